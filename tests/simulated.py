"""Two devices that compute on the CPU, and object to whatever a GPU would object to.

They refuse an operation on tensors of different devices, NumPy, a product of integer matrices, and
a generator of another device. Their autocast casts what CUDA's casts. They also count each
operation that would make the host wait, and have graphs like CUDA's. torch cannot unregister a
backend, so the tests that use them run in a process of their own.
"""

from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from compolens.core.runtime import graphs

aten = torch.ops.aten
NAME = "simulated"
waits, launches = Counter(), Counter()

_COPIES = (aten.copy_, aten._to_copy)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2)
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot)
_FACTORIES = "empty empty_strided arange eye linspace randperm scalar_tensor full zeros ones"
_libraries, _generators, _cast_to, _captures = [], {}, {}, []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        device = torch.device(NAME, device.index or 0)
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=device, **layout
        )
        tensor.held = values
        return tensor

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def numpy(self, *, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy.__dict__.update({k: v for k, v in vars(self).items() if k != "held"})
        return memo.setdefault(id(self), copy)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **kwargs or {})


def _run(operation, *args, **kwargs):
    kind, given = operation.overloadpacket, tree_leaves((args, kwargs))
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    devices = [x.device for x in tensors if isinstance(x, OnDevice)]
    target = torch.device(
        kwargs.get("device") or (args[0].device if kind in _COPIES else devices[0])
    )
    checked = [args[0], *args[2:3]] if kind in _INDEXING else tensors
    checked = [x for x in checked if isinstance(x, torch.Tensor)]
    written = checked[0] if operation._schema.is_mutable or kind in _INDEXING else None
    strays = (
        [x for x in checked if x.device != devices[0] and (x.ndim or x is written)]
        if devices
        else []
    )
    if kind not in _COPIES and (strays or len(set(devices)) > 1):
        raise RuntimeError(f"{operation} got tensors on {[str(x.device) for x in tensors]}")
    if (generator := kwargs.get("generator")) is not None and generator._cdata not in _generators:
        raise RuntimeError(f"{operation} on {target} got a generator of the CPU")
    if kind in _PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{operation} on {target} takes no {args[0].dtype}")
    by_mask = kind in _INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
    from_host = kind in _COPIES and any(x.is_cpu for x in tensors)
    if kind in _WAITING or by_mask or from_host or target.type == "cpu":
        waits[str(kind)] += 1
        if _captures:
            raise RuntimeError(f"{operation} waits for the device during a capture")
    wrappers = {id(x.held): x for x in tensors if isinstance(x, OnDevice)}
    args, kwargs = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
    kwargs |= {"device": "cpu"} if "device" in kwargs else {}
    result = operation(*args, **kwargs)
    if not (operation.is_view or torch.Tag.inplace_view in operation.tags):
        launches[str(kind)] += 1
        for operations in _captures[-1:]:
            operations.append((operation, *tree_map(_alias, (args, kwargs, result))))

    def wrap(values):
        if not isinstance(values, torch.Tensor) or target.type != NAME:
            return values
        if (same := wrappers.get(id(values))) is None:
            return OnDevice(values, target)
        if (same.shape, same.stride()) != (values.shape, values.stride()):
            same.data = OnDevice(values, target)
        return same

    return tree_map(wrap, result)


def _alias(x):
    return x.detach() if isinstance(x, torch.Tensor) else x


class Graphs:
    """A replay repeats the captured operations on the same memory, and runs none of the Python."""

    rehearsing = nullcontext

    def __init__(self, device):
        pass

    def capture(self, function):
        _captures.append(operations := [])
        try:
            with graphs.ScalarsOnDevice():
                outputs = function()
        finally:
            _captures.pop()

        @torch.no_grad()
        def replay():
            launches["graph"] += 1
            for operation, args, kwargs, results in operations:
                with torch.autocast("cpu", enabled=False):
                    found = operation(*args, **kwargs)
                for place, values in zip(tree_leaves(results), tree_leaves(found), strict=True):
                    if isinstance(place, torch.Tensor) and place.data_ptr() != values.data_ptr():
                        place.copy_(values)

        return replay, outputs


def _autocast(operation, *args, **kwargs):
    """Runs CUDA's autocast on stand-ins, and casts our inputs to the type of their result."""

    def is_cast(x):
        return isinstance(x, OnDevice) and x.is_floating_point() and x.dtype != torch.float64

    def on_cuda(x):
        is_tensor = isinstance(x, torch.Tensor)
        return torch.empty(x.shape, dtype=x.dtype, device="cuda") if is_tensor else x

    low, given = torch.get_autocast_dtype(NAME), (args, kwargs)
    with torch.autocast(NAME, enabled=False):
        key = (operation, low, *(getattr(x, "dtype", None) for x in tree_leaves(given)))
        if key not in _cast_to:
            torch.set_autocast_dtype("cuda", low)
            with torch.no_grad(), temporarily_clear_interpreter_stack(), FakeTensorMode():
                stand_ins = tree_map(on_cuda, given)
                torch.set_autocast_enabled("cuda", True)
                try:
                    _cast_to[key] = tree_leaves(operation(*stand_ins[0], **stand_ins[1]))[0].dtype
                finally:
                    torch.set_autocast_enabled("cuda", False)
        args, kwargs = tree_map(lambda x: x.to(_cast_to[key]) if is_cast(x) else x, given)
        return operation(*args, **kwargs)


def _follow_cuda_autocast(library):
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(aten, packet), overload or "default")
            library.impl(operation, partial(_autocast, operation), "AutocastPrivateUse1")
    _libraries.append(others := torch.library.Library("_", "IMPL"))
    with suppress(RuntimeError):  # torch may have registered one itself
        others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = cls.__base__("cpu")
        if torch.device(device).type == NAME:
            _generators[generator._cdata] = generator
        return generator


def _lstm_cell(by_input, by_state, cell, input_bias=None, state_bias=None):
    gates = by_input + by_state + (0 if input_bias is None else input_bias + state_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def install():
    state = torch.Generator().get_state()
    backend = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 2,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: state,
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    _setup_privateuseone_for_python_backend(NAME, backend)
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name in _FACTORIES.split():
        for overload in getattr(aten, name).overloads():
            operation = getattr(getattr(aten, name), overload)
            if any(argument.name == "device" for argument in operation._schema.arguments):
                library.impl(operation, partial(_run, operation), "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, to, *_: _run(aten.copy_.default, to, source), "PrivateUse1"
    )
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")  # the CPU has none
    _follow_cuda_autocast(library)
    # Autograd has a thread for only one such device.
    torch.autograd.backward = torch.autograd.set_multithreading_enabled(False)(
        torch.autograd.backward
    )
    torch.accelerator.empty_cache = lambda: None
    torch.Generator = _Generator
    torch.cuda.is_current_stream_capturing = lambda: bool(_captures)  # transformers asks
    graphs.GRAPHS[NAME] = Graphs
