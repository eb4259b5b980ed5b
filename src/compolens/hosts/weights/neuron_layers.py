"""Which weights feed and read the hidden units of a model's MLPs."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from compolens.hosts.adapters.detect import is_a
from compolens.hosts.overrides import own_class
from compolens.hosts.weights.layouts import attention_layer, attention_role, stores_input_first
from compolens.hosts.weights.naming import CONVOLUTIONS, Weight

_LAST_PROJECTION = re.compile(
    r"(.*\.)?(W_out|down_proj|dense_4h_to_h|fc2|fc_out|linear2|lin2|output\.dense"
    r"|(mlp|ffn?|feed_forward|DenseReluDense)\.(out|c_proj|proj|wo|Wo|w2))(\.weight)?"
)


def has_attention(weights: Mapping[str, Weight]) -> bool:
    """Whether these are a transformer's weights."""
    return any(attention_role(weight) in ("query", "fused") for weight in weights.values())


def is_linear(module: nn.Module) -> bool:
    """Whether calling the module multiplies its input's last axis by its one matrix."""
    return isinstance(module, nn.Linear) or is_a(module, "transformers", "Conv1D")


def only_multiplies(module: nn.Module) -> bool:
    """Whether a module is a linear layer with its usual `forward`, and is not being traced."""
    if is_a(module, "transformers", "Conv1D"):
        # A wrapper may have copied the function's name, but not that of its code.
        code = getattr(_forward(module), "__code__", None)
        return getattr(code, "co_qualname", "") == "Conv1D.forward"
    return _forward(module) is nn.Linear.forward


def only_convolves(module: nn.Module) -> bool:
    """Whether a module is a convolution whose `forward` nobody has changed."""
    return _forward(module) in (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


def _forward(module: nn.Module) -> Any:
    kind: Any = own_class(module)
    forward = vars(module).get("forward", kind.forward)
    if not type(forward).__module__.startswith("nnsight."):
        return forward
    # Outside a trace, its wrapper only calls what it wraps, and any hook of accelerate.
    with suppress(AttributeError, TypeError):  # its internals have changed
        if forward.state.active()[0] is None and "_hf_hook" not in vars(module):
            return forward.state.body
    return None


def input_axis(weight: Weight) -> int:
    """The axis of a matrix that meets the layer's input."""
    return 0 if stores_input_first(*weight.owners[0]) else 1


def mlp_layers(weights: Mapping[str, Weight]) -> dict[str, list[str]]:
    """Each weight that reads a layer of hidden units, with the weights that feed those units.

    In a transformer they are known by name. Otherwise a linear layer reads hidden units if it
    follows, in the same module, a linear layer whose output has the width of its input.
    """
    transformer = has_attention(weights)
    siblings: dict[str, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        owner, attribute = weight.owners[0]
        matrix = weight.parameter.ndim == 2 and (is_linear(owner) or attribute.startswith("W_"))
        other = weight.is_embedding or weight.auxiliary or (transformer and attention_layer(name))
        if matrix and not other:
            parent = weight.path.removesuffix(".weight").rpartition(".")[0]
            siblings[re.sub(r"\.(intermediate|output)$", "", parent)].append(name)  # as in BERT
    if transformer:
        named = {
            name: [other for other in names if other != name]
            for names in siblings.values()
            for name in names
            if _LAST_PROJECTION.fullmatch(weights[name].path)
        }
        if named:
            return named
    return {
        name: [before]
        for names in siblings.values()
        if not has_attention({name: weights[name] for name in names})
        for before, name in itertools.pairwise(names)
        if _widths(weights[before])[1] == _widths(weights[name])[0]
    }


def output_kinds(weights: Mapping[str, Weight]) -> dict[str, str]:
    """What each weight's outputs are: `"neuron"`, `"residual"`, `"attention"` or `"output"`."""
    layers, transformer = mlp_layers(weights), has_attention(weights)
    feeding = {name for names in layers.values() for name in names}

    def kind(name: str, weight: Weight) -> str:
        if name in feeding or isinstance(weight.owners[0][0], CONVOLUTIONS):
            return "neuron"
        if transformer and attention_layer(name) and attention_role(weight):
            return "residual" if attention_role(weight) == "output" else "attention"
        return "residual" if transformer and name in layers else "output"

    return {name: kind(name, weight) for name, weight in weights.items()}


def _widths(weight: Weight) -> tuple[int, int]:
    """Of the layer's input and of its output."""
    axis = input_axis(weight)
    return weight.parameter.shape[axis], weight.parameter.shape[1 - axis]
