"""The oracle for edges: a transformer as an explicit graph, in which each reader has its own input.

It calls a Hugging Face model's own modules, once for each head, under plain hooks.
"""

import contextlib
import functools

import torch

HEADS = 4
# The blocks, the final norm, the attention, and its projections: q, k, v (or all) and the output.
_LLAMA = ("model.layers", "model.norm", "self_attn", "q_proj", "k_proj", "v_proj", "o_proj")
_PARTS = {
    "gpt2": ("transformer.h", "transformer.ln_f", "attn", "c_attn", "c_proj"),
    "gpt_neox": (
        *("gpt_neox.layers", "gpt_neox.final_layer_norm"),
        *("attention", "query_key_value", "dense"),
    ),
}
_NORMS = {"gpt2": ("ln_1", "ln_2"), "gemma2": ("input_layernorm", "pre_feedforward_layernorm")}


class PerHead:
    def __init__(self, model, ids):
        self.model, self.kind = model, model.config.model_type
        blocks, last, self.attention, *self.projections = _PARTS.get(self.kind, _LLAMA)
        self.blocks, self.last = model.get_submodule(blocks), model.get_submodule(last)
        self.norms = _NORMS.get(self.kind, ("input_layernorm", "post_attention_layernorm"))
        self.arguments = {}
        with contextlib.ExitStack() as stack:
            for block in self.blocks:
                layer = block.get_submodule(self.attention)
                stack.enter_context(layer.register_forward_pre_hook(self._note, with_kwargs=True))
            model(ids, use_cache=False)

    def embedded(self, ids):
        return self.model(ids, output_hidden_states=True).hidden_states[0].detach()

    def run(self, embedded, patched=(), twin=None):
        """The logits, each writer's output, and each reader's input.

        `patched` is a set of edges, or says for each how far it is patched.
        """
        shares = patched if isinstance(patched, dict) else dict.fromkeys(patched, 1.0)
        written, read = {"input": embedded}, {}
        constant = 0

        def reading(reader, writers):
            parts = (
                written[w].lerp(twin[w], shares[w, reader]) if (w, reader) in shares else written[w]
                for w in writers
            )
            read[reader] = sum(parts) + constant
            return read[reader]

        for n, block in enumerate(self.blocks):
            before, (first, second) = list(written), map(block.get_submodule, self.norms)
            parallel = self.kind == "gpt_neox" and reading(f"m{n}", before)
            output = block.get_submodule(f"{self.attention}.{self.projections[-1]}")
            heads, bias = [], output(torch.zeros_like(embedded))
            for head in range(HEADS):
                inputs = [first(reading(f"a{n}.h{head}<{c}>", before)) for c in "qkv"]
                own = torch.arange(embedded.shape[2]) * HEADS // embedded.shape[2] == head
                heads.append(output(self._mixed(block, inputs) * own) - bias)
            constant = constant + bias
            if self.kind == "gemma2":  # it has no biases
                norm = block.post_attention_layernorm
                scale = (sum(heads).square().mean(-1, keepdim=True) + norm.eps).rsqrt()
                heads = [x * scale * (1 + norm.weight) for x in heads]
            written |= {f"a{n}.h{head}": x for head, x in enumerate(heads)}
            x = reading(f"m{n}", list(written)) if parallel is False else parallel
            after = getattr(block, "post_feedforward_layernorm", lambda x: x)
            written[f"m{n}"] = after(block.mlp(second(x)))
        logits = self.model.get_output_embeddings()(self.last(reading("logits", list(written))))
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        return cap * (logits / cap).tanh() if cap else logits, written, read

    def _note(self, layer, args, kwargs):
        self.arguments[layer] = args, kwargs

    def _mixed(self, block, inputs):
        """The input of the output projection, if all heads had these inputs for q, k and v."""
        layer, seen = block.get_submodule(self.attention), []
        *projections, output = map(layer.get_submodule, self.projections)

        def fused(linear, _, x):
            size = x.shape[-1] // 3 // (1 if self.kind == "gpt2" else HEADS)
            letters = torch.arange(x.shape[-1]) // size % 3
            return sum(linear.forward(own) * (letters == n) for n, own in enumerate(inputs))

        def apart(own, linear, *_):
            return linear.forward(own)

        with contextlib.ExitStack() as stack:
            stack.enter_context(output.register_forward_pre_hook(lambda _, x: seen.append(x[0])))
            for linear, own in zip(projections, inputs, strict=False):
                hook = fused if len(projections) == 1 else functools.partial(apart, own)
                stack.enter_context(linear.register_forward_hook(hook))
            args, kwargs = self.arguments[layer]
            layer(*args, **kwargs)
        return seen[0]


def only_these(ranking, edges):
    """The subnetwork of these pairs of a source and a target."""
    every = ~ranking.top(0)
    marks = [edge in edges for edge in every.units()[["source", "target"]].itertuples(False, None)]
    parts = torch.tensor(marks).split([mask.numel() for mask in every.masks.values()])
    every.masks = {g: p.view_as(m) for (g, m), p in zip(every.masks.items(), parts, strict=True)}
    return every
