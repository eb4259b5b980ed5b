"""A tiny random model of each architecture in transformers, and of the main timm families."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
MASKED = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys() - SEQ2SEQ.keys()
CLASSIFIERS = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
WITH_IMAGES = ("aya_vision", "gemma3", "git", "llava", "paligemma", "vipllava")
_AUTO = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "masked": transformers.AutoModelForMaskedLM,
    "classifier": transformers.AutoModelForSequenceClassification,
    "images": transformers.AutoModelForImageTextToText,
}
MASK_TOKEN, IMAGE_TOKEN, IMAGE_SIZE = 5, 6, 8
# All differ from each other and from the batch's sizes, so that an oracle can go by shape.
VOCABULARY, WIDTH, HEADS, HIDDEN, EXPERTS = 67, 32, 4, 40, 6
_MOST_PARAMETERS = 3e7

_SIZES = {
    r"(src_|tgt_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(word_embed_proj_|emb_|embedding_|embed_)dim|n_embd|d_model|lru_width"
    r"|(attention_|cross_attention_)?hidden_size|(input_|output_)?embedding_size": WIDTH,
    r"(swa_)?num_(encoder_|decoder_)?attention_heads|(en|de)coder_attention_heads|n_heads?"
    r"|num_heads|attention_heads": HEADS,
    r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads|num_query_groups": 2,
    r"(swa_|attention_|v_|qk_|global_|index_|linear_|linear_key_|linear_value_)?head_dim|d_kv"
    r"|d_head|dim_head|kv_channels|attention_head_size": WIDTH // HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim|linear_num_(value_)?heads|index_n_heads": 4,
    r"linear_num_key_heads|num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(dense_|prefix_dense_)?intermediate_size(_mlp)?|(encoder_|decoder_)?ffn_dim|d_ff|dff|dim_ff"
    r"|n_inner|d_inner|ffn_hidden_size|feed_forward_size": HIDDEN,
    r"(moe_|shared_|shared_experts?_|moe_shared_expert_)intermediate_size"
    r"|expert_ffn_hidden_size": 24,
    r"(moe_)?num_(local_)?experts|n_routed_experts": EXPERTS,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace|o_groups": 1,
    r"(kv|q|o)_lora_rank|hidden_size_per_layer_input|(mamba_d_|ssm_)?state(_size)?"
    r"|(mamba_)?chunk_size|moe_latent_size|router_hidden_size|swa_(kv|q)_lora_rank": 16,
    r"mamba_(n|num)_heads|mamba_d_head|mamba_head_?dim|time_step_rank|mamba_dt_rank": 8,
    r"image_size": IMAGE_SIZE,
    r"patch_size|mm_tokens_per_image|image_seq_length|num_image_tokens": 4,
    r"image_token_(id|index)": IMAGE_TOKEN,
    r"projection_dim|alignment_intermediate_size": WIDTH,
    r"mamba_d_ssm": 2 * WIDTH,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_DEPTH = re.compile(r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth")
_DOUBLED = {
    "attention_hidden_size": 2 * WIDTH,
    "attention_head_dim": 16,
    "use_mamba_kernels": False,
}
_SPECIAL = {
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": HIDDEN, "moe_num_experts": EXPERTS, "hidden_size": WIDTH},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "led": {"attention_window": 4},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "zaya": {"num_experts_per_tok": 1},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2} | _DOUBLED,
    "zamba2": {"hybrid_layer_ids": [1]} | _DOUBLED,
}


def _shrunk(config, causal=False, **changes):
    """The config's own settings, with every size small."""
    settings = {k: v for k, v in vars(config).items() if not k.startswith(("_", "ignore_keys"))}
    depths = {value for key, value in settings.items() if _DEPTH.fullmatch(key)}
    for key, value in list(settings.items()):
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = _shrunk(value)
        elif _DEPTH.fullmatch(key) and value:
            settings[key] = 2
        elif size is not None and (type(value) is int or (value is None and size != 16)):
            settings[key] = size
        elif isinstance(value, list) and len(value) in depths:  # one of each kind of layer
            settings[key] = [value[0], next((v for v in value if v != value[0]), value[0])]
        elif re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", key):
            settings[key] = {"pad": 0, "bos": 1, "dec": 1, "eos": 2}[key[:3]]
    if "kv_lora_rank" in settings:  # latent attention has keys for every head
        settings |= {"num_key_value_heads": HEADS, "head_dim": 4}
    if causal and "is_decoder" in settings:
        settings["is_decoder"] = True
    return type(config)(**settings | changes)


def language_model(kind, family="causal"):
    """The same weights each time, large enough for every part to matter."""
    default = transformers.AutoConfig.for_model(kind)
    config = _shrunk(default, causal=family == "causal", **_SPECIAL.get(kind, {}))
    auto = _AUTO[family]
    if family == "masked":
        config.mask_token_id = MASK_TOKEN
    if family == "classifier":
        config.num_labels, config.get_text_config().pad_token_id = 12, 0
    with torch.device("meta"):
        count = auto.from_config(config, attn_implementation="eager").num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    return _randomized(auto.from_config(config, attn_implementation="eager", dtype=torch.float32))


def bridge(model):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()


def has_bridge(kind, *, seq2seq=False):
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

    return (SEQ2SEQ if seq2seq else CAUSAL)[kind] in SUPPORTED_ARCHITECTURES


_VIT = {"img_size": 64, "patch_size": 16, "embed_dim": WIDTH, "depth": 2, "num_heads": HEADS}
_STAGES = {"img_size": 64, "embed_dim": 24, "depths": (2, 2), "num_heads": (HEADS, HEADS)}
TIMM = {
    "beit_base_patch16_224": _VIT,
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (12, 20, 28, 36)},
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (12, 20, 28, 36)},
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (12, 20, 28, 36)},
    "deit_tiny_distilled_patch16_224": _VIT,
    "densenet121": {"growth_rate": 6, "block_config": (1, 1, 1, 1)},
    "efficientnet_b0": {},
    "eva02_tiny_patch14_224": _VIT,
    "maxvit_pico_rw_256": {"img_size": 64},
    "mixer_s32_224": {"img_size": 64},
    "mobilenetv3_small_050": {},
    "nf_resnet26": {},
    "regnety_002": {},
    "resnet10t": {},
    "resnetv2_18": {},
    "swin_tiny_patch4_window7_224": _STAGES | {"window_size": 4},
    "swinv2_tiny_window8_256": _STAGES | {"window_size": 4},
    "vit_base_patch16_reg4_gap_256": _VIT,
    "vit_small_patch14_reg4_dinov2": _VIT,
    "vit_tiny_patch16_224": _VIT,
}


def vision_model(kind):
    import timm

    torch.manual_seed(0)
    return _randomized(timm.create_model(kind, num_classes=VOCABULARY, **TIMM[kind]))


@torch.no_grad()
def _randomized(model):
    for parameter in model.parameters():
        if parameter.squeeze().ndim > 1:
            inputs = parameter[0].numel() if parameter.ndim == 4 else WIDTH
            parameter.normal_(0, inputs**-0.5)
        else:
            parameter += 0.1 * torch.randn_like(parameter) + 0.3 * (parameter.abs() < 1e-3).all()
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek V4's experts for each token
            table.copy_(torch.rand(len(table), EXPERTS).argsort()[:, : table.shape[1]])
    return model.eval()
