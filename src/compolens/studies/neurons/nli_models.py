"""The two classifiers of the inference study. Each makes its own batches from pairs of text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from compolens.core.data.padding import last_real, padded
from compolens.hosts.adapters.detect import host_of
from compolens.neurons.explain import explain_neurons
from compolens.neurons.results.explanations import Explanations
from compolens.tasks.nli import LABELS
from compolens.text.parses import as_sentence
from compolens.units.blocks import edited

Texts = Sequence[tuple[str, str]]
Logits = Float[Tensor, "pair label"]
_PADDING, _UNKNOWN = 0, 1


class Recurrent(nn.Module):
    """The classifier of Mu and Andreas: one LSTM for both sentences, and one hidden layer."""

    def __init__(
        self, train: Texts, *, hidden: int = 512, units: int = 1024, spread: float = 1.0
    ) -> None:
        super().__init__()
        counts = Counter(word for pair in train for text in pair for word in _words(text))
        # Words seen once train the vector of unknown words.
        known = sorted(word for word, count in counts.items() if count > 1)
        self._ids = {word: index for index, word in enumerate(known, 2)}
        self.embedding = nn.Embedding(len(known) + 2, 300, padding_idx=_PADDING)
        self.embedding.weight.detach().mul_(spread)
        self.lstm = nn.LSTM(300, hidden, batch_first=True)
        self.norm, self.dropout = nn.BatchNorm1d(4 * hidden), nn.Dropout(0.1)
        self.hidden = nn.Sequential(nn.Linear(4 * hidden, units), nn.ReLU())
        self.head = nn.Linear(units, len(LABELS))

    def batch(self, pairs: Texts) -> dict[str, Tensor]:
        """The arguments of `forward`."""
        premises, hypotheses = ([self._encode(pair[side]) for pair in pairs] for side in (0, 1))
        return {"premise": padded(premises, _PADDING), "hypothesis": padded(hypotheses, _PADDING)}

    def forward(
        self, premise: Int[Tensor, "pair word"], hypothesis: Int[Tensor, "pair other_word"]
    ) -> Logits:
        """A logit for each label."""
        p, h = self._last_state(premise), self._last_state(hypothesis)
        features = self.dropout(self.norm(torch.cat([p, h, p - h, p * h], 1)))
        return self.head(self.dropout(self.hidden(features)))

    def explain(self, *data: Any, units: int | None = None, **search: Any) -> Explanations:
        """`explain_neurons` on the hidden layer, or on some of its units."""
        if units is not None:  # they are drawn alike, so the first ones are a fair sample
            search["encode"] = lambda hidden: hidden[:, :units]
        return explain_neurons(self, *data, site="hidden", threshold=0, min_active=0.05, **search)

    def _encode(self, text: str) -> list[int]:
        return [self._ids.get(word, _UNKNOWN) for word in _words(text)]

    def _last_state(self, ids: Int[Tensor, "pair word"]) -> Float[Tensor, "pair hidden"]:
        states, _ = self.lstm(self.embedding(ids))
        return states[torch.arange(len(ids), device=ids.device), last_real(ids != _PADDING)]


class Pooled(nn.Module):
    """A pretrained encoder, with a linear head on the mean of each neuron of its last MLP."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.site = encoder, f"blocks.{len(encoder.blocks) - 1}.mlp.hook_post"
        self.head = nn.Linear(encoder.cfg.d_mlp, len(LABELS))
        encoder.requires_grad_(False)
        encoder.blocks.requires_grad_(True)

    def batch(self, pairs: Texts) -> dict[str, Tensor]:
        """The arguments of `forward`."""
        sides = map(list, zip(*pairs, strict=True))
        options = {"padding": True, "padding_side": "right", "truncation": True, "max_length": 128}
        return dict(self.encoder.tokenizer(*sides, **options, return_tensors="pt"))

    def forward(self, **tokens: Int[Tensor, "pair token"]) -> Logits:
        """A logit for each label."""
        seen: list[Tensor] = []
        with edited(self.encoder, sites=self.site, edit=lambda neurons, _: seen.append(neurons)):
            host_of(self.encoder).final_states(tokens)
        real = tokens["attention_mask"][..., None]
        return self.head((seen[0] * real).sum(1) / real.sum(1))

    def explain(self, *data: Any, **search: Any) -> Explanations:
        """`explain_neurons` on the neurons that the head reads."""
        search |= {"site": self.site, "pool": "mean", "top_fraction": 0.1}
        return explain_neurons(self.encoder, *data, **search)


def _words(text: str) -> list[str]:
    return [word.form.lower() for word in as_sentence(text).words]
