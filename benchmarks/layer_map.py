"""The map by layer and position on pretrained GPT-2, beside a loop of TransformerLens's hooks."""

import sys
import time

import circuits
import measure
import torch
from ranking import difference, load, tensors

import compolens as cl

PROMPTS = 16
HOOKS = {"residual": "hook_resid_post", "attention": "hook_attn_out", "mlp": "hook_mlp_out"}


@torch.no_grad()
def hook_loop(model, batch, hook):
    """A pass for each layer and position, as in `transformer_lens.patching`."""
    clean, corrupt, answers = tensors(model, batch)
    sites = [f"blocks.{layer}.{hook}" for layer in range(model.cfg.n_layers)]
    _, cache = model.run_with_cache(corrupt, names_filter=sites)
    intact, effects = difference(model(clean), answers), []
    for site in sites:
        for position in range(clean.shape[1]):

            def patch(x, hook, position=position, source=cache[site]):
                x[:, position] = source[:, position]
                return x

            logits = model.run_with_hooks(clean, fwd_hooks=[(site, patch)])
            effects.append((intact - difference(logits, answers)).mean())
    return torch.stack(effects).cpu()


def layer_map(model, batch, kind):
    found = cl.rank_units(model, [batch], granularity=kind, positions="each", progress=False)
    return torch.tensor(found.to_frame()["effect"].to_numpy())


def timed(function, *arguments):
    """With one thread it is the processor's time, which other programs do not lengthen."""
    clock = measure.now if measure.ON_GPU or torch.get_num_threads() > 1 else time.process_time
    start, result = clock(), function(*arguments)
    return clock() - start, result


def speed(model, kinds):
    """A token before the first that differs needs no pass, so the early twins are the hard case."""
    (early,) = circuits.ioi(PROMPTS, 1)
    late = []
    for text, receiver, giver in zip(
        *(early[k] for k in ("text", "correct", "incorrect")), strict=True
    ):
        late.append(receiver.join(text.rsplit(giver, 1)))
    tasks = {"three new names": early, "the giver swapped": early | {"counterfactual": late}}
    layer_map(model, circuits.ioi(1, 0)[0], "mlp")  # imports, and the first pass's hooks
    for kind in kinds:
        for name, batch in tasks.items():
            ours, found = timed(layer_map, model, batch, kind)
            loop, expected = timed(hook_loop, model, batch, HOOKS[kind])
            yield kind, name, loop, ours, loop / ours, float((found - expected).abs().max())


if __name__ == "__main__":
    columns = ["output", "twin", "loop, seconds", "`rank_units`", "speed-up", "largest difference"]
    title = f"GPT-2 by layer and token, on {PROMPTS} IOI prompts"
    measure.table(title, columns, speed(load(), sys.argv[1:] or HOOKS))
