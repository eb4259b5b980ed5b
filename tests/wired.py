"""Transformers that are wired by hand, so that it is known what feeds what.

The stream holds named features beside one large constant, which keeps the norms nearly linear.
Each token has random values of the inputs `x`, `y` and `z`, and its twin the opposite of some.
"""

import torch
import transformers

import compolens as cl

WIDTH, HEADS, LAYERS, TOKENS, CONSTANT = 32, 4, 3, 1024, 100.0
FEATURES = ["constant", "x", "y", "z", "out", "a", "b", "c", "d"]
INPUTS = FEATURES[1:4]


def network(wires, noise=0.0, seed=0):
    """A Llama whose logit difference is the feature `out`.

    A wire is `(node, feature read, feature written, gain)`. A head `(layer, head)` copies the
    feature's mean over the tokens so far. `("mlp", layer)` passes on that of its own token or,
    if it reads two, the larger.
    """
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(vocab_size=TOKENS, num_attention_heads=HEADS, **sizes)
    model, at = transformers.LlamaForCausalLM(config).eval().requires_grad_(False), FEATURES.index
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        weight.normal_(0, 1, generator=generator).mul_(noise)
        if "norm" in name:
            weight.fill_(CONSTANT / WIDTH**0.5)
        else:
            weight[:, 0] = 0
    tokens, embedding = torch.arange(TOKENS), model.model.embed_tokens.weight
    sizes = 0.5 + torch.rand(TOKENS // 8, 3, generator=generator)
    embedding[:, 0] = CONSTANT
    embedding[:, 1:4] = sizes[tokens // 8] * (1 - 2 * (tokens[:, None] >> torch.arange(3) & 1))
    model.lm_head.weight[1, at("out")] = 1
    used = {}
    for node, read, written, gain in wires:
        slot = used[node] = used.get(node, -1) + 1
        if node[0] != "mlp":
            attention = model.model.layers[node[0]].self_attn
            slot += node[1] * WIDTH // HEADS
            attention.v_proj.weight[slot, at(read)] = 1
            attention.o_proj.weight[at(written), slot] = gain
            continue
        mlp, (first, *second) = model.model.layers[node[1]].mlp, read.split()
        mlp.gate_proj.weight[2 * slot, 0], mlp.up_proj.weight[2 * slot, at(first)] = 0.2, 0.05
        mlp.down_proj.weight[at(written), 2 * slot : 2 * slot + 2] = gain
        for other in second:  # max(a, b) = a + relu(b - a)
            mlp.gate_proj.weight[2 * slot + 1, [at(other), at(first)]] = torch.tensor([20.0, -20.0])
            mlp.up_proj.weight[2 * slot + 1, 0] = 0.05 / CONSTANT
    return model


def prompts(count=64, cues="xyz", seed=0):
    """The cues are positive in the prompts, and negative in their twins. Other inputs vary."""
    ids = torch.randint(TOKENS, (count, 3), generator=torch.Generator().manual_seed(seed))
    bits = sum(1 << INPUTS.index(cue) for cue in cues)
    answers = {"correct": torch.ones(count, dtype=int), "incorrect": torch.zeros(count, dtype=int)}
    return {"input_ids": ids & ~bits, "counterfactual": ids | bits} | answers


def units(model, nodes):
    """The subnetwork of some heads, or of the first two neurons of an MLP."""
    if nodes[0][0] != "mlp":
        return cl.Subnetwork.from_heads(model, nodes)
    some = cl.find_subnetwork(
        model, [prompts(1)], granularity="neuron", method="magnitude", density=0.5
    )
    some.masks = {
        name: (torch.arange(16) < 2 * (("mlp", int(name.split(".")[2])) in nodes)).expand_as(mask)
        for name, mask in some.masks.items()
    }
    return some


S, R, OTHER = (0, 0), (2, 0), (2, 1)
SENT = (S, "x", "a", 1)
BOTTLENECK = [((0, n), "x", "a", 1) for n in range(HEADS)] + [(R, "a", "out", 1)]
# For each network: its wires, the receivers, and the right verdict on the paths from S to those.
TRUTHS = {
    "a chain": ([SENT, (R, "a", "out", 1)], [R], "acts through"),
    "a chain by way of a third": (
        [SENT, ((1, 2), "a", "b", 1), (R, "b", "out", 1)],
        [R],
        "acts through",
    ),
    "a chain into neurons": ([SENT, (("mlp", 1), "a", "out", 1)], [("mlp", 1)], "acts through"),
    "most of the effect": (
        [SENT, (R, "a", "out", 3), ((1, 1), "a", "out", 1)],
        [R],
        "acts through",
    ),
    "a sender that does harm": (
        [SENT, (R, "a", "out", -1), (OTHER, "y", "out", 3)],
        [R],
        "acts through",
    ),
    "receivers that push back": (
        [SENT, (R, "a", "out", -1), ((1, 1), "a", "out", 2)],
        [R],
        "counteracted",
    ),
    "both matter, in parallel": (
        [SENT, (OTHER, "a", "out", 1), (R, "y", "out", 1)],
        [R],
        "does not",
    ),
    "a sender that writes the logits": ([(S, "x", "out", 1), (R, "x", "out", 1)], [R], "does not"),
    "receivers that read it for nothing": (
        [SENT, (OTHER, "a", "out", 1), (R, "a", "b", 1), (R, "y", "out", 1)],
        [R],
        "does not",
    ),
    "receivers that read everything": (BOTTLENECK, [R], "inconclusive"),
    "all heads as receivers": (
        [SENT, (R, "a", "out", 1)],
        [(2, n) for n in range(HEADS)],
        "inconclusive",
    ),
    "any receiver would do": (
        [SENT, *(((2, n), "a", "out", 1) for n in range(HEADS))],
        [R],
        "inconclusive",
    ),
    "a backup": (
        [SENT, (R, "a", "b", 1), (OTHER, "a", "c", 1), (("mlp", 2), "b c", "out", 1)],
        [R],
        "inconclusive",
    ),
    "a sender that does nothing": ([SENT, (R, "y", "out", 1)], [R], "inconclusive"),
}
