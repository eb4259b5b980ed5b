"""Erasing grammatical number from a pretrained language model."""

from pathlib import Path
from typing import Any

from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.pretrained import load_decoder
from compolens.report import causal
from compolens.report.page import Figure, Section
from compolens.run.scores.accuracy import minimal_pairs
from compolens.run.scores.sentences import SIDES
from compolens.studies.common.output import Output
from compolens.syntax import features
from compolens.syntax.causal.run import causal_test
from compolens.syntax.erasers.fit import fit_scrubber
from compolens.syntax.labelling import label_tokens
from compolens.text.blimp import read_blimp
from compolens.text.treebanks import read_conllu

_BATCH = 32


def run(output: Output, name: str, treebank: Path, pairs: Path) -> None:
    """Fit erasers on the treebank, score each BLiMP paradigm, and write results and report."""
    if not output.main:  # there is one seed, so nothing to share out
        return
    out, seed = output.folder, output.seed
    sentences = sorted(read_conllu(treebank), key=lambda sentence: len(sentence.text))
    paradigms = _paradigms(pairs, output.preset.pairs, seed)
    model = load_decoder(name, device=output.device)
    data = label_tokens(sentences, _number, tokenizer=model, subwords="last")
    # Every fifth batch is kept out of the fit, so that the probe checks each site on new tokens.
    fitted = [batch for index, batch in enumerate(data) if index % 5 != 4]
    options: Any = {"validation": data[4::5] or None, "seed": seed}
    scrubber = fit_scrubber(model, fitted, sites="blocks.*.hook_resid_post", **options)
    scrubber.save(out / "scrubber")
    test = causal_test(
        model, paradigms, scrubbers={"number": scrubber}, score=minimal_pairs, seed=seed
    )
    test.save(out / "test")
    print(test, flush=True)
    sources = {"model": name, "treebank": treebank.name, "pairs": pairs.resolve().name}
    output.write_results(sources | causal.record(test))
    lead = (
        f"We erased grammatical number ({', '.join(scrubber.names)}) after every block of {name}, "
        f"with erasers fitted and checked on the {len(sentences):,} sentences of {treebank.name}. "
        "Then we asked how often the model still prefers the acceptable sentence of a minimal pair."
    )
    check = Figure.of(scrubber.plot(), "Can a fresh linear probe still read number?")
    section = Section("Number", [*causal.parts(test), check], test.verdict)
    output.write_report("Does this model use grammatical number?", lead, [section, causal.GUIDE])


def _number(sentence: Any) -> list[Any]:
    """Nouns such as "clothes" agree as plurals, and are too rare to erase as a class."""
    return ["Plur" if n == "Ptan" else n for n in features.morphology("Number")(sentence)]


def _paradigms(path: Path, limit: int, seed: int) -> dict[str, list[Any]]:
    """A random sample of each paradigm, in batches of about one length."""
    found: dict[str, list[tuple[str, str]]] = {}
    for batch in read_blimp(path):
        for good, bad, paradigm in zip(*(batch[key] for key in (*SIDES, "UID")), strict=True):
            found.setdefault(paradigm, []).append((good, bad))
    batches = {}
    for paradigm, pairs in found.items():
        drawn = numpy_generator(seed, "pairs", paradigm).permutation(len(pairs))[:limit]
        rows = sorted((pairs[index] for index in drawn), key=lambda pair: len(pair[0]))
        parts = (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))
        batches[paradigm] = [tuple(map(list, zip(*part, strict=True))) for part in parts]
    return batches
