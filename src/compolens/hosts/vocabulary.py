"""A model's tokens and their embeddings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from compolens.hosts.adapters.base import Host, encoded
from compolens.hosts.adapters.detect import host_of, is_a
from compolens.hosts.members import own_parameters


def is_model(value: Any) -> bool:
    """Whether a value is a model of some host."""
    return isinstance(value, nn.Module) or is_a(value, "nnsight", "Envoy")


def encoding(model_or_tokenizer: Any) -> tuple[Any, Callable[[str], Sequence[int]]]:
    """The tokenizer, and a function that adds the special tokens that the model is run with."""
    if not is_model(model_or_tokenizer):
        return model_or_tokenizer, partial(encoded, model_or_tokenizer)
    if getattr(model_or_tokenizer, "tokenizer", None) is None:
        name = type(model_or_tokenizer).__name__
        raise TypeError(f"This {name} holds no tokenizer. Pass its tokenizer as tokenizer=.")
    host = host_of(model_or_tokenizer)
    return host.tokenizer, host.encode


def word_vectors(model: Any, words: Sequence[str], tokenizer: Any) -> dict[str, Tensor]:
    """The mean input embedding of each word's tokens, for the words that the model knows."""
    tokenizer, table = tokenizer or encoding(model)[0], _input_embeddings(model).detach()
    # With a leading space, as the word would be tokenized inside a sentence.
    rows = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    return {
        word: table[torch.tensor(ids, device=table.device)].float().mean(0)
        for word, ids in zip(words, rows, strict=True)
        if ids and tokenizer.unk_token_id not in ids
    }


def _input_embeddings(model: Any) -> Float[Tensor, "token width"]:
    host = host_of(model)
    module: Any = getattr(host, "pretrained", host.module)
    if is_a(module, "transformers", "PreTrainedModel"):
        return _table_of(host, module.get_input_embeddings())
    if hasattr(module, "W_E"):
        return module.W_E
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding)]
    if len(tables) != 1:
        raise ValueError(
            f"Cannot tell which of this model's {len(tables)} embeddings holds its words. "
            "Pass that matrix, with vocabulary=."
        )
    return _table_of(host, tables[0])


def _table_of(host: Host, embedding: Any) -> Float[Tensor, "token width"]:
    if not host.storage.plain and "weight" in own_parameters(embedding):
        return host.storage.values((embedding, "weight"))
    return embedding.weight
