"""Rows of token ids, padded to one length."""

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

LEFT_OUT = -100  # the label of a token that the loss ignores, as in torch and Hugging Face
Rows = Sequence[Sequence[int]]


def padded(rows: Rows, value: int = 0, side: str = "right") -> Int[Tensor, "batch position"]:
    """The rows as one tensor on the CPU."""
    tensors = [torch.tensor(row, dtype=torch.long, device="cpu") for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


def padded_tokens(rows: Rows, value: int = 0, side: str = "right") -> dict[str, Tensor]:
    """`input_ids`, and the `attention_mask` that tells them from their padding."""
    real = [[1] * len(row) for row in rows]
    return {"input_ids": padded(rows, value, side), "attention_mask": padded(real, 0, side)}


def first_real(mask: Int[Tensor, "batch position"]) -> Int[Tensor, " batch"]:
    """The position of each row's first token that is not padding."""
    return mask.long().argmax(1)


def last_real(mask: Int[Tensor, "batch position"]) -> Int[Tensor, " batch"]:
    """The position of each row's last token that is not padding."""
    return mask.shape[1] - 1 - first_real(mask.flip(1))
