"""CUDA graphs: recording the kernels that a function starts, to start them all again at once."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted
from compolens.core.runtime.torch_internals import abandon_capture

Replay = Callable[[], None]


class CudaGraphs:
    """Captures graphs on one device. They share their memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._taken = 0

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """A block on the stream that captures, in which libraries set up what they need there."""
        usual, own = torch.cuda.current_stream(self._device), _capture_stream(self._device)
        with cleanup_stack() as undo, torch.cuda.device(self._device), torch.cuda.stream(own):
            undo.callback(usual.wait_stream, own)
            own.wait_stream(usual)
            yield

    def capture(self, function: Callable[[], Any]) -> tuple[Replay, Any]:
        """A function that runs `function`'s kernels again, and the outputs that it overwrites.

        Raises:
            RuntimeError: If `function` waits for the device, or the graphs would take more memory
                than they leave free. An ordinary pass must still fit beside them.
        """
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # a graph cannot use the blocks that torch holds in reserve
        before = torch.cuda.memory_reserved(self._device)
        with self.rehearsing(), cleanup_stack() as undo:
            with uninterrupted():
                # Freeing an earlier graph during the capture would invalidate it.
                undo.callback(gc.enable if gc.isenabled() else gc.disable)
                gc.disable()
                # Relaxed, so that a loader's threads may go on using the device.
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
                undo.callback(self._end, graph)
            with _refusing_waits(), ScalarsOnDevice():
                outputs = function()
        self._taken += torch.cuda.memory_reserved(self._device) - before
        if self._taken > torch.cuda.mem_get_info(self._device)[0]:
            raise RuntimeError("the graphs would take over half of the free memory")
        return graph.replay, outputs

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings(action="ignore"):  # of an empty graph
            try:
                graph.capture_end()
            except RuntimeError:
                abandon_capture(self._device, self._pool)
                raise


GRAPHS: dict[str, Any] = {"cuda": CudaGraphs}  # by kind of device


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise before a wait reaches CUDA, where it would break the capture."""
    with warnings.catch_warnings(action="ignore"), cleanup_stack() as undo:  # it is a prototype
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield


class ScalarsOnDevice(TorchFunctionMode):
    """Makes `torch.tensor(number, device=...)` a fill. As a copy from the host, it would wait."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.tensor and args and type(args[0]) in (bool, int, float):
            return torch.full((), args[0], **kwargs or {})
        return func(*args, **kwargs or {})
