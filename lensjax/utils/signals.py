"""Deferral of the signals that end a process, so that work can stop at a consistent point."""

import signal
import threading
from types import FrameType
from typing import Self

# Schedulers send these before they kill a job, and a closed terminal sends SIGHUP.
_TERMINATION_SIGNALS = [
    signal.Signals[name]
    for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
    if hasattr(signal, name)
]


class DeferredSignals:
    """A context that records SIGINT and, optionally, the signals that terminate the process.

    A second SIGINT raises `KeyboardInterrupt`. A termination signal is raised again on exit. A
    signal that is ignored or has a custom handler is not deferred.
    """

    def __init__(self, include_termination: bool) -> None:
        self._default_handlers = {signal.SIGINT: signal.default_int_handler} | {
            number: signal.SIG_DFL for number in _TERMINATION_SIGNALS if include_termination
        }
        self._deferred: list[signal.Signals] = []
        self.received: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._default_handlers.items():
                if signal.getsignal(number) is handler:
                    self._deferred.append(number)
                    signal.signal(number, self._record_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number in self._deferred:
            if signal.getsignal(number) == self._record_signal:
                signal.signal(number, self._default_handlers[number])
        for received_number in self.received:
            if received_number != signal.SIGINT:
                signal.raise_signal(received_number)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
