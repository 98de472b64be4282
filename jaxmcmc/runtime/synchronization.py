"""Synchronisation points, at which a run can be saved and all hosts can stop together."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from jaxmcmc.runtime.devices import Devices

GRACE_SECONDS = 0.6  # for which Ctrl-C waits for the next synchronisation point


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `KeyboardInterrupt`, unless the application handles or ignores it."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _raise_interrupt(*details: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends it twice, which must not abort the save
    raise KeyboardInterrupt


class Saver(Protocol):
    def is_due(self) -> bool: ...

    def save(self, state: Any, wait: bool) -> None: ...


class SyncPoint:
    """In a `with` block, a run with a checkpoint or several hosts defers Ctrl-C until the next `reach`."""

    def __init__(self, saver: Saver | None, devices: Devices) -> None:
        self._saver, self._devices = saver, devices
        self._is_active = saver is not None or devices.num_hosts > 1
        self._is_interrupted = self._timed_out = False
        self._previous_handlers: dict[int, Any] = {}
        self._timer = threading.Timer(GRACE_SECONDS, self._time_out)
        self.agreed_to_stop = False

    def __enter__(self) -> SyncPoint:
        if self._is_active and threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) in (signal.default_int_handler, _raise_interrupt):
                    self._previous_handlers[number] = signal.signal(number, self._on_interrupt)
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._timer.cancel()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self._is_interrupted and kind is None:
            raise KeyboardInterrupt

    def reach(self, state: Any, may_save: bool) -> None:
        """Save `state` if a save is due, and stop if any host was interrupted."""
        if not self._is_active:
            return
        saver = self._saver if may_save else None
        requests = self._devices.gather_from_hosts([self._is_interrupted, bool(saver and saver.is_due())])
        must_stop, is_due = map(any, zip(*requests, strict=True))
        if must_stop:
            self._timer.cancel()
        if saver and (must_stop or is_due):
            saver.save(state, wait=must_stop)
        if must_stop:
            self.agreed_to_stop = True
            raise KeyboardInterrupt

    def save(self, state: Any) -> None:
        """Save `state` now, and wait until it is on the disk."""
        if self._saver:
            self._saver.save(state, wait=True)

    def _on_interrupt(self, number: int, *details: object) -> None:
        if not self._is_interrupted:
            self._is_interrupted = True
            if self._devices.num_hosts == 1:  # a host that left alone would hang the others
                self._timer.start()
        elif number == signal.SIGINT or self._timed_out:  # a repeated SIGTERM does not cancel the save
            raise KeyboardInterrupt

    def _time_out(self) -> None:
        self._timed_out = True
        _thread.interrupt_main(signal.Signals(min(self._previous_handlers)))
