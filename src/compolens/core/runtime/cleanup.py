"""Undoing changes to a user's model, even after an exception or Ctrl-C."""

import _thread
import contextlib
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


class _Guard:
    """The handler of Ctrl-C while any block of ours is open.

    An interrupt in the code that enters or leaves a `with` block would skip that block's cleanup.
    So such an interrupt is sent again, to arrive a moment later.

    Attributes:
        blocks: How many are open in the main thread.
        delays: How many of those hold an interrupt back until they end.
    """

    def __init__(self) -> None:
        self.blocks = self.delays = 0
        self.usual: Any = None
        self.held = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.delays:
            self.held = True
        elif frame and _between_blocks(frame):
            _thread.start_new_thread(_thread.interrupt_main, ())
        else:
            self.usual(number, frame)


_guard = _Guard()
_MANAGER = type(contextmanager(iter)(()))
_ENTER_AND_EXIT = (_MANAGER.__enter__.__code__, _MANAGER.__exit__.__code__)


def _between_blocks(frame: FrameType) -> bool:
    """Whether a block is being entered or left, also under the handler of another signal."""
    code = frame.f_code
    if code.co_filename == contextlib.__file__ or code.co_name in ("__enter__", "__exit__"):
        return True
    inner_flags = 0
    for outer, _ in traceback.walk_stack(frame):
        # An exception in the generator itself is safe, and it may run the model for minutes.
        beside = outer.f_code in _ENTER_AND_EXIT and not inner_flags & inspect.CO_GENERATOR
        if beside or outer.f_code.co_filename == __file__:
            return True
        inner_flags = outer.f_code.co_flags
    return False


@contextmanager
def _guarded(*, delay: bool) -> Iterator[None]:
    # No other thread is ever interrupted.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if callable(handler := signal.getsignal(signal.SIGINT)) and handler is not _guard:
        _guard.usual = handler
        signal.signal(signal.SIGINT, _guard)
    _guard.blocks, _guard.delays = _guard.blocks + 1, _guard.delays + delay
    try:
        yield
    finally:
        _guard.blocks, _guard.delays = _guard.blocks - 1, _guard.delays - delay
        if not _guard.blocks and isinstance(signal.getsignal(signal.SIGINT), _Guard):
            signal.signal(signal.SIGINT, _guard.usual)
        if _guard.held and not _guard.delays:
            _guard.held = False
            _guard.usual(signal.SIGINT, None)


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """Delay Ctrl-C until the block ends."""
    return _guarded(delay=True)


@contextmanager
def cleanup_stack() -> Iterator[ExitStack]:
    """An `ExitStack` whose unwinding Ctrl-C cannot skip or cut short.

    Register each undo before its change, or make both inside `uninterrupted()`.
    """
    with _guarded(delay=False):
        undo = ExitStack()
        try:
            yield undo
        finally:
            with uninterrupted():
                undo.close()
