"""Prompts in regions, and an oracle for them: plain hooks, one example at a time."""

from contextlib import ExitStack

import torch

from cases import CASES, hooked_transformer, module_of, output, small_tokenizer
from cases import bridge as lens_bridge
from cases import transformer as hugging_face

NAMES = ("time", "subject", "place")
_PIECES = [  # a prompt's, its twin's, and the answers
    (("Back then,", " the old pilots", " at the lake"), " the pilot", " were", " was"),
    (("Today,", " the dog", " near it"), " all the old dogs", " is", " are"),
    (("Today,", " the pilots", " at the old lake"), " the pilot", " are", " is"),
    (("Back then,", " it", " near the lake"), " the dogs", " was", " were"),
]
ROWS = [
    {
        "text": dict(zip(NAMES, pieces, strict=True)),
        "counterfactual": dict(zip(NAMES, (pieces[0], subject, pieces[2]), strict=True)),
        "correct": correct,
        "incorrect": incorrect,
    }
    for pieces, subject, correct, incorrect in _PIECES
]
TOKENIZER_TEXT = ["".join([*pieces, *rest]) for pieces, *rest in _PIECES]


def joined(pieces):
    return "".join(pieces.values())


def plain(rows):
    return [row | {key: joined(row[key]) for key in ("text", "counterfactual")} for row in rows]


def columns(rows):
    return {key: [row[key] for row in rows] for key in rows[0]}


def reader(host="hf-gpt2"):
    """A tiny model with a tokenizer, for a name in `cases.LANGUAGE` or `"hf-<model type>"`."""
    tokenizer = small_tokenizer(TOKENIZER_TEXT)
    library, _, kind = host.partition("-")
    kind = "gpt2" if kind == "compatible" else kind
    if library == "hooked":
        model = hooked_transformer(d_vocab=len(tokenizer))
        model.cfg.tokenizer_prepends_bos = False
    elif library.startswith("bridge"):
        model = lens_bridge(kind, vocab_size=len(tokenizer))
    else:
        model = hugging_face(kind, vocab_size=len(tokenizer))
    if host == "bridge-compatible":
        model.enable_compatibility_mode(disable_warnings=True)
    if library == "nnsight":
        model = type(CASES[host].build())(model)
    model.tokenizer = tokenizer
    return model


class Oracle:
    """It tokenizes each region apart, which is right as long as each starts with a space."""

    def __init__(self, model):
        self.model, self.tokenizer = model, model.tokenizer
        lens = hasattr(model, "to_tokens")
        self.start = model.to_tokens("Today")[0, :-1].tolist() if lens else []

    def module(self, site):
        points = getattr(self.model, "hook_dict", {})
        return points[site] if site in points else module_of(self.model).get_submodule(site)

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def spans(self, pieces):
        ids, spans = list(self.start), {None: list(range(len(self.start)))}
        for name, piece in pieces.items():
            spans[name] = list(range(len(ids), len(ids) + len(self.ids(piece))))
            ids += self.ids(piece)
        return ids, spans

    @torch.no_grad()
    def run(self, ids, sites=(), edit=None):
        def hook(site, _, __, out):
            x = (out[0] if isinstance(out, tuple) else out).clone()
            edit(site, x[0])
            return (x, *out[1:]) if isinstance(out, tuple) else x

        with ExitStack() as hooks:
            for site in sites:
                own = lambda *call, site=site: hook(site, *call)  # noqa: E731
                hooks.enter_context(self.module(site).register_forward_hook(own))
            return output(self.model, torch.tensor([ids]))[0]

    def patched(self, row, sites, regions=None, units=slice(None), answer=()):
        """The logits with these regions patched; by default all tokens, the answer's too."""
        (ids, own), (other_ids, other) = self.spans(row["text"]), self.spans(row["counterfactual"])
        pairs = [p for n in regions or own for p in zip(own[n][::-1], other[n][::-1], strict=False)]
        pairs += [] if regions else [(len(ids) + n, len(other_ids) + n) for n in range(len(answer))]
        source = {}
        self.run([*other_ids, *answer], sites, source.__setitem__)

        def edit(site, x):
            for here, there in pairs:
                x[here, units] = source[site][there, units]

        return self.run([*ids, *answer], sites, edit)

    def difference(self, row, *patch, **how):
        totals = []
        for answer in (self.ids(row["correct"]), self.ids(row["incorrect"])):
            logits = self.patched(row, *patch or [()], answer=answer[:-1], **how)[-len(answer) :]
            totals.append(logits.log_softmax(-1)[range(len(answer)), answer].sum())
        return totals[0] - totals[1]

    def effects(self, rows, site, regions=None, **how):
        falls = [self.difference(r) - self.difference(r, [site], regions, **how) for r in rows]
        return torch.stack(falls)
