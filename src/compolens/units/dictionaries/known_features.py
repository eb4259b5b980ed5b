"""Trying a dictionary out: how it takes a site's activation, and what tells it from another."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core import names
from compolens.core.data.batches import digest
from compolens.core.runtime.precision import full_precision
from compolens.units.dictionaries.dictionary import Dictionary
from compolens.units.dictionaries.features import Features

_TOLERANCE = 0.01  # for another device's rounding; the tensors themselves are compared exactly


@dataclass(frozen=True, eq=False)
class KnownFeatures:
    """What a result keeps of a dictionary. All but `features` is saved.

    Attributes:
        shape: How the site's own units lie in its last axes.
        units: How the features lie there.
        hash: Of the dictionary's tensors.
        responses: Of `encode` and of `decode` to fixed inputs, which show options such as a top k.
        features: `None` in a loaded result, until the dictionary is given back.
    """

    site: str
    shape: list[int]
    units: list[int]
    hash: str
    responses: list[list[float]]
    features: Features | None = field(default=None, repr=False)

    @classmethod
    def of(cls, site: str, shape: Sequence[int], given: Any) -> Self:
        """Try a dictionary on made-up activations of this site."""
        if not all(callable(getattr(given, name, None)) for name in ("encode", "decode")):
            raise TypeError(
                f"The dictionary for {site!r} needs the methods encode and decode, but it is a "
                f"{type(given).__name__}. Pass the autoencoder itself."
            )
        if hasattr(getattr(given, "cfg", None), "d_out"):  # as SAELens marks them
            raise ValueError(
                f"The dictionary for {site!r} is a transcoder, which decodes to another site than "
                "it reads. Use one that reconstructs its own input."
            )
        dictionary, errors = Dictionary(given), []
        for by_row in (True, False):
            features = Features(site, tuple(shape), dictionary, by_row)
            try:
                found, apart = cls._tried(features)
            except Exception as error:  # of the user's code, so of any kind
                errors.append(error)
                continue
            if not apart:
                raise ValueError(
                    f"The dictionary for {site!r} gives a token other features when the rest "
                    "of its batch or its prompt changes, as a batch top-k does. Use its form for "
                    "inference, which encodes each token alone."
                )
            return found
        raise ValueError(
            f"The dictionary for {site!r} must encode activations of width {math.prod(shape)} to "
            "one tensor of features, and decode that to the same width. On a row for each token "
            f"or pixel it gave {errors[0]!r}, and on the site's own shape {errors[1]!r}."
        ) from errors[0]

    @classmethod
    @torch.no_grad()
    def _tried(cls, features: Features) -> tuple[Self, bool]:
        """And whether examples, and their tokens, are encoded apart from each other."""
        shape, dictionary, pixels = features.shape, features.dictionary, features.channels_first
        x = _made_up((2, shape[0], *[3] * len(shape[1:])) if pixels else (2, 4, *shape))
        stored, axis = dictionary.tensors(), 1 if pixels else -1
        with dictionary.frozen(), full_precision(x):
            before = dictionary.tensors()  # in the same order, but with copies of small buffers
            beside_quiet = features.read(torch.stack([x[0], x[1] / 100])).float()
            # A row's other tokens may be padding. Its other pixels never are.
            among_others = features.read(torch.cat([x[:, :1], -x[:, 1:-1], x[:, -1:]], 1)).float()
            values = features.read(x := torch.stack([x[0], x[1] * 10])).float()
            decoded = features.decoded(_made_up(values.shape), x)
            # Not those that an encode has replaced, which are its notes.
            still = set(map(id, dictionary.tensors()))
            lasting = [t for t, used in zip(stored, before, strict=True) if id(used) in still]
        places = values.movedim(axis, -1).shape[:-1]
        if places != (x.movedim(1, -1).shape[:-1] if pixels else x.shape[:2]):
            raise ValueError(f"features of shape {list(values.shape)} for {list(x.shape)}")
        units = [values.shape[axis], *(shape[1:] if pixels else ())]
        # Sums of magnitudes, as a tie in a top k may fall either way.
        sums = values.abs().sum(axis), (decoded * x).flatten(2).sum(2)
        responses = [part.flatten().nan_to_num().tolist() for part in sums]
        known = cls(features.site, list(shape), units, digest(lasting), responses, features)
        alone = pixels or _close(values[0, [0, -1]], among_others[0, [0, -1]])
        return known, alone and _close(values[0], beside_quiet[0])

    def record(self) -> dict[str, Any]:
        """As plain data, from which `KnownFeatures(**record)` makes it again."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "features"}

    def same(self, other: "KnownFeatures | None") -> bool:
        """Whether both are of one dictionary."""
        if other is None or (self.units, self.hash) != (other.units, other.hash):
            return False
        return all(map(_close, self.responses, other.responses))

    def given(self, dictionary: Any) -> Self:
        """The same with its dictionary at hand. Another is refused."""
        if not self.same(found := self.of(self.site, self.shape, dictionary)):
            raise ValueError(
                f"The dictionary for {self.site!r} is not the one that these features were found "
                "with: its weights, its dtype or its options differ, so the same numbers would be "
                "other features. Use that one, as it was then."
            )
        return found

    def checked(self) -> Features:
        """The features to hook, if the dictionary is at hand and has not changed."""
        if self.features is None:
            raise ValueError(
                f"These are features of a dictionary at {self.site!r}, which a saved result does "
                f"not hold. Open it with compolens.load(path, dictionaries={{{self.site!r}: sae}})."
            )
        features = self.given(self.features.dictionary.given).features
        assert features
        return features


def given_back(known: Sequence[KnownFeatures], dictionaries: Any) -> dict[str, KnownFeatures]:
    """Each site's features, with their dictionary from the argument `dictionaries`."""
    by_site = {own.site: own for own in known}
    if not isinstance(dictionaries, Mapping) or dictionaries.keys() != by_site.keys() or not known:
        raise ValueError(
            f"These units are features, so dictionaries= must map exactly {names.brief(by_site)} "
            "to the dictionaries that they were found with."
            if known
            else "These units are no features of a dictionary. Leave out dictionaries=."
        )
    return {site: own.given(dictionaries[site]) for site, own in by_site.items()}


def owner_of(encode: Any) -> Any:
    """`sae`, if this is `sae.encode`."""
    owner = getattr(encode, "__self__", None)
    return owner if getattr(owner, "encode", None) == encode else None


def noted(encode: Any, site: str, x: Tensor, units: Sequence[int]) -> dict[str, Any]:
    """The settings' entry for the dictionary whose `encode` turned `x` into units of this shape.

    It is empty for any other function, whose units can be explained but not silenced.
    """
    pixels = len(units) > 1
    shapes = [[x.shape[1], *units[1:]]] if pixels else [x.shape[2:], x.shape[-1:]][x.ndim < 4 :]
    for shape in shapes if (given := owner_of(encode)) is not None else ():
        with suppress(Exception):  # explaining needs nothing but encode
            known = KnownFeatures.of(site, shape, given)
            assert known.features
            with known.features.dictionary.frozen():
                ours = known.features.read(x[:1])
            if known.units == list(units) and _close(ours, encode(x[:1])):
                return {"dictionary": known.record()}
    return {}


def explained(settings: Mapping[str, Any], dictionaries: Any) -> KnownFeatures | None:
    """The features that were `noted` in these settings, if any, with their dictionary."""
    known = [KnownFeatures(**settings["dictionary"])] if "dictionary" in settings else []
    if not known and dictionaries is None:
        return None
    return given_back(known, dictionaries)[settings["site"]]


def _made_up(shape: Sequence[int]) -> Float[Tensor, "*shape"]:
    """Like noise, but the same in every version of torch."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return steps.square().sin().float().view(*shape)


def _close(first: Any, second: Any) -> bool:
    a, b = (torch.as_tensor(v, device="cpu").float().nan_to_num() for v in (first, second))
    return a.shape == b.shape and bool((a - b).norm() <= _TOLERANCE * a.norm())
