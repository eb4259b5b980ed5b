"""The demo's measurements."""

from typing import Any

import torch

from compolens.batch.batch import Batch
from compolens.composition.result import CompositionTest
from compolens.composition.run import composition_test
from compolens.core.data.examples import batched, examples_of
from compolens.core.data.padding import LEFT_OUT, last_real
from compolens.hosts.adapters.detect import host_of
from compolens.run.scores import accuracy
from compolens.studies.demo.formulas import Formulas, explain_top_neurons
from compolens.subnetworks.structural.data.subroutine import Subroutine
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.structural.run import structural_test
from compolens.syntax.causal.result import CausalTest
from compolens.syntax.causal.run import causal_test
from compolens.syntax.erasers.fit import fit_scrubber
from compolens.syntax.erasers.scrubber import Scrubber
from compolens.tasks import copulas

_SHARES, _SCORED_BATCH, _TRAINED_BATCH = (0.4, 0.1, 0.5), 50, 16


class Steps:
    """One model and its prompts. Every step is tested on nouns that it was not fitted on.

    Attributes:
        example: For each subroutine, one test prompt with its counterfactual and its verbs.
    """

    def __init__(self, model: Any, preset: Any, seed: int) -> None:
        self._model, self._host, self._preset, self._seed = model, host_of(model), preset, seed
        self._data = {name: self._split(name, preset.per_noun) for name in copulas.SUBROUTINES}
        # An eraser needs more tokens in a wider model, and each prompt has one with a tag.
        per_noun = max(preset.labelled_per_noun, model.cfg.d_model // 64)
        self._labelled = self._split("number", per_noun)
        self.example = {name: examples_of(data.test)[-1] for name, data in self._data.items()}

    def recombine(self) -> CompositionTest:
        """The composition test, after each block."""
        rows = copulas.table(self._preset.nouns, self._seed)
        options: Any = {"factors": copulas.SUBROUTINES, "groups": "noun", "seed": self._seed}
        return composition_test(self._model, rows, **options)

    def rank_neurons(self) -> StructuralTest:
        """The structural test on heads and neurons, patched at the last token."""
        options = {"method": "attribution", "density": self._preset.neuron_density}
        return structural_test(self._model, self._data, seed=self._seed, **options)

    def learn_masks(self, first: int) -> StructuralTest:
        """The same test with one learned mask for each subroutine, from this block on."""
        data = {
            name: Subroutine(
                batched(examples_of(own.train), _TRAINED_BATCH), own.validation, own.test
            )
            for name, own in self._data.items()
        }
        weights = [f"blocks.{block}.*" for block in range(first, len(self._model.blocks))]
        options = {"density": self._preset.weight_density, "steps": self._preset.mask_steps}
        options["learning_rate"] = self._preset.learning_rate
        return structural_test(
            self._model, data, weights=weights, chance=0.5, seeds=1, seed=self._seed, **options
        )

    def explain(self, neurons: StructuralTest) -> Formulas:
        """Formulas for the top neurons, on prompts with the nouns of the test."""
        count, prompts = (
            self._preset.explained,
            self._split("number", self._preset.explained_per_noun),
        )
        return explain_top_neurons(self._host, neurons, prompts.test, count, self._seed)

    def erase_number(self, site: str) -> tuple[Scrubber, CausalTest]:
        """Erase the subject's number at a site, and score both subroutines."""
        train = [self._tagged(b) for b in self._labelled.train + self._labelled.validation]
        scrubber = fit_scrubber(self._model, train, sites=site, seed=self._seed)
        # With tags, the erasure is verified on the prompts that are scored.
        tests = {
            name: [
                b | self._tagged(b) for b in self._split(name, self._preset.erased_per_noun).test
            ]
            for name in self._data
        }
        options: Any = {"score": accuracy.logit_diff, "chance": 0.5, "seed": self._seed}
        options["groups"] = "noun"
        return scrubber, causal_test(self._model, tests, scrubbers={"number": scrubber}, **options)

    def _split(self, name: str, per_noun: int) -> Subroutine:
        rows = copulas.examples(
            name, per_noun, self._seed, lambda s: len(self._host.encode(s)), for_last_token=True
        )
        options: Any = {"shares": _SHARES, "batch_size": _SCORED_BATCH, "seed": self._seed}
        return Subroutine.split(rows, groups="noun", **options)

    def _tagged(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The last token, where the verb is chosen, is tagged with the subject's number."""
        own = Batch(self._host, batch["text"])
        real, plural = own.real, batch["plural"].to(own.inputs["input_ids"])[:, None]
        assert real is not None
        last = torch.arange(real.shape[1], device=real.device) == last_real(real)[:, None]
        tags = torch.where(last, plural, LEFT_OUT)
        return own.inputs | {"tags": tags, "tag_names": ["singular", "plural"]}
