"""One seed of the trial of Wang et al.'s circuit.

Usage: python findings/ioi.py SEED OUT
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformer_lens.model_bridge import TransformerBridge

import compolens as cl

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from circuits import IOI_HEADS, NEGATIVE_MOVERS, ioi

PROMPTS = 64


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
        "published on top": len(top & IOI_HEADS),
        "negative": len(top & NEGATIVE_MOVERS),
    }


if __name__ == "__main__":
    seed, out, started = int(sys.argv[1]), Path(sys.argv[2]), time.monotonic()
    results = {"study": "ioi", "seed": seed, "preset": {"name": "medium"}, "figures": figures(seed)}
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(results | {"seconds": time.monotonic() - started}))
