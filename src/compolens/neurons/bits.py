"""Rows of flags, 64 to a word."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped, UInt64

from compolens.neurons.jit import helper


def packed(
    flags: Shaped[np.ndarray, "*row flag"], spare: int = 0
) -> UInt64[np.ndarray, "*row word"]:
    """With at least `spare` zeros at the end of each row."""
    octets = np.packbits(flags, -1, bitorder="little")
    words = np.zeros((*flags.shape[:-1], -(-(flags.shape[-1] + spare) // 64)), np.uint64)
    words.view(np.uint8)[..., : octets.shape[-1]] = octets
    return words


def unpacked(words: UInt64[np.ndarray, "*row word"], count: int) -> Bool[np.ndarray, "*row flag"]:
    """The first `count` flags of each row."""
    return np.unpackbits(words.view(np.uint8), -1, count, bitorder="little").view(bool)


@helper
def is_set(words: Any, flag: Any) -> Any:
    """Such as whether a formula holds in an atom."""
    place = np.uint64(flag)
    return (words[place >> np.uint64(6)] >> (place & np.uint64(63))) & np.uint64(1) != 0


@helper
def ones(word: Any) -> int:
    """How many bits are set. The compiler makes one instruction of this."""
    count = 0
    while word:
        word &= word - np.uint64(1)
        count += 1
    return count


@helper
def lowest(word: Any) -> int:
    """The place of the first bit that is set."""
    return ones(~word & (word - np.uint64(1)))
