"""What each reader of concepts returns."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from compolens.neurons.concepts.atoms import Atoms, Indices, joined
from compolens.text.alignment import Aligned
from compolens.text.parses import Sentence
from compolens.vision.images import Frames, ImageFiles


@dataclass(frozen=True, eq=False)
class Source:
    """Concepts, and what is known of the samples that they describe.

    Attributes:
        position: The shape of one sample; `()` for concepts of whole samples.
        frames: For images, the part of each that its masks cover, if we have cropped them.
        parses: For text, each sentence and its tokens, which are the positions.
        kinds: The kind of each concept whose name does not start with it.
    """

    names: list[str]
    position: tuple[int, ...]
    atoms: Atoms
    images: ImageFiles | None = None
    frames: Frames | None = None
    parses: list[tuple[Sentence, Aligned]] | None = None
    kinds: dict[str, str] = field(default_factory=dict)

    def joined(self, other: "Source") -> "Source":
        """The concepts of both, over the same samples."""
        if self.images and other.images:
            first, second = (
                [Path(f).name for f in own.files] for own in (self.images, other.images)
            )
            if first != second and set(first) & set(second):
                a, b = next((a, b) for a, b in zip(first, second, strict=True) if a != b)
                raise ValueError(
                    f"These concepts have their images in another order: {a} meets {b}. Put them "
                    "in one order first, with concepts[indices]."
                )
        return Source(
            self.names + other.names,
            self.position or other.position,
            joined(self.atoms, other.atoms),
            self.images or other.images,
            self.frames or other.frames,
            self.parses or other.parses,
            self.kinds | other.kinds,
        )

    def of_samples(self, samples: Indices) -> "Source":
        """With only these samples, in this order."""
        frames, images, parses = self.frames, None, self.parses
        if frames:
            frames = replace(frames, boxes=frames.boxes[samples], turned=frames.turned[samples])
            images = self.images and frames.images([self.images.files[n] for n in samples])
        own = {
            "images": images,
            "frames": frames,
            "parses": parses and [parses[n] for n in samples],
        }
        return replace(self, atoms=self.atoms.of_samples(samples), **own)  # type: ignore[arg-type]


def kind_of(name: str) -> str:
    """`pos` for `pos:NOUN`, `hyp:tok` for `hyp:tok:dog`, and `label` for a bare name."""
    parts = name.split(":")
    prefix = ":".join(parts[: 2 if parts[0] in ("pre", "hyp") and len(parts) > 2 else 1])
    return prefix if prefix and len(parts) > 1 else "label"
