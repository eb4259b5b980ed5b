"""One seed of the trial of Wang et al.'s circuit.

Usage: python findings/ioi.py SEED OUT
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from transformer_lens.model_bridge import TransformerBridge

import compolens as cl

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from circuits import IOI_HEADS, NEGATIVE_MOVERS, ioi

PROMPTS = 64
# Where the paper keeps a head: the others write at the last token.
AFTER_SUBJECT = {(2, 2), (4, 11)}
AT_REPEAT = {(0, 1), (0, 10), (3, 0), (5, 5), (5, 8), (5, 9), (6, 9)}
REPEAT = 10  # in every template, the position of the subject's second mention


@torch.no_grad()
def as_published(model, data):
    """The logit differences with all else at its mean over the template's counterfactuals."""
    clean, other, right, wrong = (
        model.to_tokens([text for batch in data for text in batch[key]])
        for key in ("text", "counterfactual", "correct", "incorrect")
    )
    rows, after = torch.arange(len(clean)), (clean == clean[:, [REPEAT]]).int().argmax(1) + 1
    assert (after < REPEAT).all()
    keep = torch.zeros(model.cfg.n_layers, *clean.shape, model.cfg.n_heads, 1, dtype=torch.bool)
    for head in IOI_HEADS:
        position = after if head in AFTER_SUBJECT else REPEAT if head in AT_REPEAT else -1
        keep[head[0], rows, position, head[1]] = True
    alike = F.normalize((clean[:, [1]] == clean[:, 1]).float(), p=1)  # by the first word
    _, cache = model.run_with_cache(other, names_filter=lambda name: name.endswith("hook_z"))

    def ablate(z, hook, layer):
        return z.where(keep[layer], torch.tensordot(alike, cache["z", layer], 1))

    hooks = [(f"blocks.{n}.attn.hook_z", partial(ablate, layer=n)) for n in range(len(keep))]
    logits = model.run_with_hooks(clean, fwd_hooks=hooks)[:, -1]
    return logits[rows, right[:, -1]] - logits[rows, wrong[:, -1]]


@torch.no_grad()
def kept(model, heads, data):
    """The logit differences with all other heads as on the counterfactual."""
    found = []
    for batch in data:
        with heads.only(model, source=batch["counterfactual"]):
            found.append(cl.metrics.logit_diff(model, batch))
    return torch.cat(found)


def figures(seed):
    model = TransformerBridge.boot_transformers("openai-community/gpt2").eval()
    train, test = (ioi(PROMPTS, each) for each in (seed, 1000 + seed))
    top = set(cl.rank_units(model, train, progress=False).top(len(IOI_HEADS)).heads)
    with torch.no_grad():
        intact = torch.cat([cl.metrics.logit_diff(model, batch) for batch in test])
    published = cl.Subnetwork.from_heads(model, sorted(IOI_HEADS))
    found = {"accuracy": float((intact > 0).float().mean())}
    for name, heads in {"published": published, "random": published.control(seed=seed)}.items():
        found[f"{name} faithfulness"] = float(kept(model, heads, test).mean() / intact.mean())
    return found | {
        "as published": float(as_published(model, test).mean() / intact.mean()),
        "published on top": len(top & IOI_HEADS),
        "negative": len(top & NEGATIVE_MOVERS),
    }


if __name__ == "__main__":
    seed, out, started = int(sys.argv[1]), Path(sys.argv[2]), time.monotonic()
    results = {"study": "ioi", "seed": seed, "preset": {"name": "medium"}, "figures": figures(seed)}
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(results | {"seconds": time.monotonic() - started}))
