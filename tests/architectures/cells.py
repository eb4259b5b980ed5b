"""Seven checks of one model. Each oracle watches torch's own operations, or sets plain hooks."""

import contextlib
import copy
import re
import traceback
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from per_head import only_these
from torch.overrides import TorchFunctionMode

import compolens as cl
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.weights.naming import CONVOLUTIONS, find_weights
from compolens.hosts.weights.neuron_layers import is_linear
from compolens.subnetworks.selection.units import select

from architectures import tiny

ROWS, SOURCE, TARGET = 3, 7, 5


class NoOracle(Exception):
    """The check does not apply to this model."""


@dataclass
class Subject:
    """A model on one host, and a twin that compolens never touches."""

    kind: str
    family: str  # "causal", "seq2seq", "masked", "classifier", "images" or "timm"
    bridged: bool = False

    def build(self):
        if self.family == "timm":
            return tiny.vision_model(self.kind)
        return tiny.language_model(self.kind, self.family)

    @cached_property
    def twin(self):
        return self.build()

    @cached_property
    def model(self):
        model = copy.deepcopy(self.twin)
        return tiny.bridge(model) if self.bridged else model

    @cached_property
    def batch(self):
        draw = {"generator": torch.Generator().manual_seed(0)}
        if self.family == "timm":
            return torch.randn(ROWS, 3, 64, 64, **draw)
        ids = torch.randint(8, 50, (ROWS, SOURCE + TARGET), **draw)
        batch = {"input_ids": ids[:, :SOURCE].contiguous()}
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        if getattr(self.twin.config, "is_encoder_decoder", False) and self.family == "seq2seq":
            batch["decoder_input_ids"] = ids[:, SOURCE:].contiguous()
        if self.family == "masked":
            batch["input_ids"][:, 3] = tiny.MASK_TOKEN
        if self.family == "classifier" and self.twin.config.is_encoder_decoder:
            batch["input_ids"][:, 3] = 2  # these read the class at the end token
        if self.family == "images":
            patches = {"git": 0, "aya_vision": 1}.get(self.kind, 4)
            places = torch.full((ROWS, patches), tiny.IMAGE_TOKEN)
            batch["input_ids"] = torch.cat([ids[:, :3], places, ids[:, 3:SOURCE]], 1)
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            batch["pixel_values"] = torch.randn(ROWS, 3, tiny.IMAGE_SIZE, tiny.IMAGE_SIZE, **draw)
        return batch

    def logits(self, model, batch=None):
        batch = self.batch if batch is None else batch
        if self.family == "timm":
            return model(batch)
        torch.manual_seed(0)
        rest = {key: value for key, value in batch.items() if key != "input_ids"}
        if self.bridged and model is self.model:
            return model(batch["input_ids"], **rest, use_cache=False)
        rest |= {} if self.family in ("masked", "classifier") else {"use_cache": False}
        return model(input_ids=batch["input_ids"], **rest).logits

    def require_runs(self):
        with torch.no_grad():
            assert self.logits(self.twin).isfinite().all()
            same(self.logits(self.model), self.logits(self.twin))


def same(ours, expected):
    assert ours.shape == expected.shape, f"shape {ours.shape}, not {expected.shape}"
    error = float((ours - expected).abs().max())
    assert error <= 2e-4 * float(expected.abs().max()), f"off by {error:.2g}"


def same_change(subject, block, expected):
    if torch.allclose(expected, subject.logits(subject.twin), rtol=0, atol=1e-6):
        raise NoOracle
    with block:
        same(subject.logits(subject.model), expected)


class _WithoutHead(TorchFunctionMode):
    """Head 1 attends to nothing, in every layer."""

    def __init__(self, family):
        super().__init__()
        self.axes = (1,) if family == "timm" else (1, 2)

    def _axis_of_heads(self, sizes):
        return next((axis for axis in self.axes if sizes[axis] == tiny.HEADS), -3)

    def __torch_function__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in ("softmax", "scaled_dot_product_attention"):
            sizes = result.shape
            if len(sizes) == 3 and sizes[0] == ROWS * tiny.HEADS:
                return result * (torch.arange(len(result)) % tiny.HEADS != 1).view(-1, 1, 1)
            if len(sizes) > 3 and sizes[axis := self._axis_of_heads(sizes)] > 1:
                return result.index_fill(axis, torch.tensor([1]), 0)
        return result


# Linear attention has no softmax, and BitNet normalizes all heads together after it.
_REMOVED_AT_THE_OUTPUT = ("bailing_hybrid", "bitnet", "kimi_linear", "minimax")


@contextlib.contextmanager
def _without_output_of_head(model):
    def cut(_, args):
        heads = args[0].unflatten(-1, (tiny.HEADS, -1))
        return heads.index_fill(-2, torch.tensor([1]), 0).flatten(-2)

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if re.search(r"attn\.o(ut)?_proj$", name):
                stack.enter_context(module.register_forward_pre_hook(cut))
        yield


def head(subject):
    """Head 1 is removed from every layer."""
    at_output = subject.kind in _REMOVED_AT_THE_OUTPUT
    with _without_output_of_head(subject.twin) if at_output else _WithoutHead(subject.family):
        expected = subject.logits(subject.twin)
    if torch.equal(expected, subject.logits(subject.twin)):
        raise NoOracle
    layers = (~cl.Subnetwork.from_heads(subject.model, [])).units().groupby("layer").size()
    heads = cl.Subnetwork.from_heads(subject.model, [(n, 1) for n in layers[layers > 1].index])
    same_change(subject, heads.ablated(subject.model), expected)


class _WithoutNeurons(TorchFunctionMode):
    """A product with one of these matrices or kernels gives only its bias in every third unit."""

    def __init__(self, weights):
        super().__init__()
        self.names = {weight.parameter.data_ptr(): name for name, weight in weights.items()}
        self.seen = {}

    def __torch_function__(self, function, _, args=(), kwargs=None):
        result, kind = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        given = dict(enumerate(args)) | (kwargs or {})
        place = {"addmm": 2, "linear": 1, "matmul": 1, "conv1d": 1, "conv2d": 1}.get(kind)
        place = "weight" if place and "weight" in given else place
        if place not in given or not (name := self.names.get(given[place].data_ptr())):
            return result
        self.seen[name], given[place] = True, given[place] * 0
        bias = function(*[given.pop(i) for i in range(len(args))], **given)
        axis = 1 if "conv" in kind else -1
        third = torch.arange(0, result.shape[axis], 3)
        return result.index_copy(axis, third, bias.index_select(axis, third))


def neuron(subject):
    """Every third output unit is removed from every linear layer and convolution."""
    host = host_of(subject.model)
    found = {
        name: weight
        for name, weight in find_weights(host).items()
        if weight.by_default
        and (is_linear(layer := weight.owners[0][0]) or isinstance(layer, CONVOLUTIONS))
    }
    with _WithoutNeurons(found) as oracle:
        expected = subject.logits(subject.model)
    selection = select(host, list(oracle.seen), "neuron")
    kept = {name: torch.arange(unit.count) % 3 > 0 for name, unit in selection.units.items()}
    same_change(subject, cl.Subnetwork(selection.masks(kept)).only(subject.model), expected)


_VIEWS = re.compile(
    "(T|Transpose|Permute|View|UnsafeView|Reshape|ReshapeAlias|Expand|Select|Slice|Index|Clone"
    "|Squeeze|Unsqueeze|ToCopy|Split|SplitWithSizes|Cat|Unbind|Alias|Repeat)Backward"
)


def _uses(output):
    """For each parameter that the output depends on, the first operations that compute with it."""
    uses, seen, stack = {}, set(), [(output.grad_fn, "")]
    while stack:
        node, user = stack.pop()
        if hasattr(node, "variable"):
            uses.setdefault(node.variable, set()).add(user)
        elif node is not None and (node, user) not in seen:
            seen.add((node, user))
            name = user if _VIEWS.match(node.name()) else node.name()
            stack += [(child, name) for child, _ in node.next_functions]
    return uses


def _lookup(tensors):
    """Tells which entries of a tensor occur in these. A bridge may split and transpose weights."""
    known = np.sort(torch.cat([t.flatten() for t in tensors]).numpy())
    return lambda t: (
        known.take(known.searchsorted(x := np.sort(t.detach(), None)), mode="clip") == x
    )


def weights(subject):
    """All that a run multiplies by is listed; the default has no other matrix; masks are zeros."""
    with torch.enable_grad():
        uses = _uses(subject.logits(subject.twin))
    factors = [
        p
        for name, p in subject.twin.named_parameters()
        if p.squeeze().ndim > 1 and "bias" not in name
        if any(re.search("[mM]m|Conv", operation) for operation in uses.get(p, ()))
    ]
    listed = find_weights(host_of(subject.model))
    is_listed = _lookup(w.parameter for w in listed.values())
    missing = sum(int((~is_listed(p)).sum()) for p in factors)
    assert not missing, f"{missing} entries are not listed"
    default = select(host_of(subject.model), None, "weight").weights
    is_chosen = _lookup(listed[name].parameter for name in default)
    pruned = subject.build()
    for (name, original), parameter in zip(
        subject.twin.named_parameters(), pruned.parameters(), strict=True
    ):
        if parameter.ndim > 1 and is_chosen(parameter).all():
            odd = [b for b in uses.get(original, ()) if re.match("Exp|Sigmoid|Softplus|Softmax", b)]
            assert not odd, f"{name} goes into {odd}"
            parameter.clamp_(min=0)
    positive = cl.Subnetwork({name: listed[name].parameter > 0 for name in default})
    same_change(subject, positive.only(subject.model), subject.logits(pruned))


def padding(subject, side="left"):
    """Rows with 0, 2 and 3 pads score as they do alone."""
    if subject.family == "timm":
        raise NoOracle
    batch = {key: value.clone() for key, value in subject.batch.items()}
    expected = []
    for row, pads in enumerate((0, 2, 3)):
        width = batch["input_ids"].shape[1]
        real = slice(pads, None) if side == "left" else slice(width - pads)
        alone = {key: value[row : row + 1].clone() for key, value in batch.items()}
        alone |= {key: alone[key][:, real] for key in ("input_ids", "attention_mask")}
        if subject.kind == "funnel":  # it cannot run so few tokens
            raise NoOracle
        last = subject.logits(subject.twin, alone)[0]
        if subject.family == "masked":
            last = last[alone["input_ids"][0] == tiny.MASK_TOKEN]
        last = last if last.ndim == 1 else last[-1]
        expected.append(last[10] - last[11])
        for key in ("input_ids", "attention_mask"):
            batch[key][row] = 0
            batch[key][row, real] = alone[key][0]
    answers = {"correct": torch.full([ROWS], 10), "incorrect": torch.full([ROWS], 11)}
    same(cl.metrics.logit_diff(subject.model, batch | answers), torch.stack(expected))


# The model itself discards these, or reads them only for their shape or in longer inputs.
_UNREAD = re.compile(
    r"pooler|bert\.activation|(rotary_emb|pos_embed)\.hook_in|compressor|indexer|score_fn"
)


def edit(subject):
    """An edit that is accepted changes the output, wherever the model reads what it gives."""
    model, host, fired = subject.model, host_of(subject.model), {}
    before = subject.logits(model)
    sites = {module: name for name, module in reversed(host.sites().items())}
    with contextlib.ExitStack() as stack:
        for module, name in sites.items():
            note = lambda _, __, x, name=name: fired.update({name: x})  # noqa: E731
            stack.enter_context(module.register_forward_hook(note))
        subject.logits(model)
    kinds = {}
    for name, value in fired.items():
        value = value[0] if isinstance(value, tuple) else value
        floats = isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()
        if floats and not _UNREAD.search(name):
            kinds.setdefault(re.sub(r"\d+", "", name), name)
    idle = []
    for site in kinds.values():
        scramble = lambda x, _: x.clamp(-9, 9) + 9 * torch.randn_like(x)  # noqa: E731
        try:
            with cl.edited(model, sites=site, edit=scramble):
                idle += [site] * torch.equal(subject.logits(model), before)
        except Exception as error:
            if not refuses(error):
                raise
    assert not idle, f"edits do nothing at {idle}"


def axis(subject):
    """`explain_neurons` finds as many units as the site has channels."""
    model = subject.model
    if subject.family == "timm":
        stages = model.feature_info
        widths = {s["module"]: s["num_chs"] for s in getattr(stages, "info", stages)}
        concepts = cl.Concepts.from_masks({"spot": torch.rand(ROWS, 32, 32) < 0.3})
    else:
        widths = _widths_by_site(subject)
        concepts = cl.Concepts.from_masks({"spot": torch.rand(ROWS, SOURCE) < 0.5})
    for site, width in widths.items():
        options = {"length": 1, "held_out": 0, "progress": False, "top_fraction": 0.2}
        found = cl.explain_neurons(model, [subject.batch], concepts, site=site, **options)
        assert len(found.to_frame()) == width, f"{len(found.to_frame())} units at {site}"


def _widths_by_site(subject):
    """The first site with the MLP's hidden width, and the last with the residual stream's."""
    shapes = {}
    with contextlib.ExitStack() as stack:
        for name, module in host_of(subject.model).sites().items():
            note = lambda _, __, x, name=name: shapes.setdefault(name, []).append(x)  # noqa: E731
            stack.enter_context(module.register_forward_hook(note))
        subject.logits(subject.model)
    found = {}
    for name, (x, *again) in shapes.items():
        if (
            isinstance(x, torch.Tensor)
            and not again
            and "expert" not in name.replace("shared_e", "")
        ):
            for width in (tiny.HIDDEN, tiny.WIDTH):
                if x.shape[-1:] == (width,) and x.numel() == ROWS * SOURCE * width and x.ndim < 4:
                    found[width] = found.get(width, name) if width == tiny.HIDDEN else name
    if not found:
        raise NoOracle
    return {name: width for width, name in found.items()}


def edge(subject):
    """The edge from the input to the values of head 1 in the first layer is patched."""
    batch, twin = subject.batch, subject.twin
    own = batch if subject.family == "timm" else batch["input_ids"]
    key, other = "images" if subject.family == "timm" else "input_ids", own.flip(0)
    data = {key: own, "counterfactual": other}
    data |= {"correct": torch.full([ROWS], 10), "incorrect": torch.full([ROWS], 11)}
    ranking = cl.rank_units(subject.model, [data], granularity="edge", steps=1, progress=False)
    with _FirstValues() as source:
        subject.logits(twin, other if subject.family == "timm" else batch | {key: other})
    with _FirstValues(source.values):
        expected = subject.logits(twin)
    block = only_these(ranking, {("input", "a0.h1<v>")}).ablated(subject.model, source=other)
    same_change(subject, block, expected)


class _FirstValues(TorchFunctionMode):
    """Notes the values that the first attention mixes, and gives head 1 those of another run."""

    def __init__(self, others=None):
        super().__init__()
        self.others, self.values, self.attended = others, None, False

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kind, kwargs = getattr(function, "__name__", ""), kwargs or {}
        mixes = self.attended and kind in ("matmul", "__matmul__", "bmm")
        place = 2 if kind == "scaled_dot_product_attention" else 1 if mixes else None
        self.attended |= kind == "softmax"
        if self.values is None and place:
            self.values = x = args[place]
            if self.others is not None:
                heads = torch.arange(x.shape[:-2].numel()).view(*x.shape[:-2], 1, 1) % tiny.HEADS
                args = (*args[:place], x.where(heads != 1, self.others), *args[place + 1 :])
        return function(*args, **kwargs)


def padded(subject):
    padding(subject, "right")
    padding(subject, "left")


CELLS = {
    "head": head,
    "neuron": neuron,
    "weights": weights,
    "padding": padded,
    "edit": edit,
    "axis": axis,
    "edge": edge,
}


def cells_of(family):
    """The further families have the layers of the first ones. Only their batches are new."""
    return list(CELLS) if family in ("causal", "seq2seq", "timm") else ["padding"]


def refuses(error):
    """Whether compolens raised it on purpose."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return "/compolens/" in last.filename and (last.line or "").startswith("raise ")


def outcome(cell, subject):
    """`right`, `refused`, `no oracle`, `wrong` or `crashed`, and the message."""
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            CELLS[cell](subject)
    except NoOracle:
        return "no oracle", ""
    except Exception as error:
        if refuses(error):
            return "refused", str(error)
        where = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, AssertionError) and where.filename == __file__:
            return "wrong", str(error)
        return "crashed", f"{error!r} at {where.filename.rpartition('/')[2]}:{where.lineno}"
    return "right", ""
