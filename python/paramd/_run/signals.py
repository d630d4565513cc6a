"""How the launcher takes the signals that stop a run, in each phase of its life."""

from __future__ import annotations

import signal
from types import FrameType

from torch.distributed.elastic.multiprocessing import SignalException

from paramd._run.messages import RunError


class StopSignals:
    def __init__(self, names: str) -> None:
        """`names` is --signals-to-handle. Until `raise_from_now`, the signals end the process."""
        self._signals = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
        for name in filter(None, map(str.strip, names.split(","))):
            if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
                raise RunError(f"--signals-to-handle: {name!r} is no signal that can be handled", 2)
            self._signals.add(signal.Signals[name])
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # As under nohup.
            self._signals.remove(signal.SIGHUP)
        # The first rendezvous blocks in C++, where no Python handler would run.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    @property
    def names(self) -> str:
        """torch needs the names, since it sets its own handlers at each launch."""
        return ",".join(sorted(number.name for number in self._signals))

    def raise_from_now(self) -> None:
        """Makes each signal raise the exception on which torch's agent stops its workers."""
        for number in self._signals:
            signal.signal(number, _raise)

    def ignore_from_now(self) -> None:
        """An impatient second Ctrl-C must not cost the final snapshot."""
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)


def _raise(number: int, frame: FrameType | None) -> None:
    raise SignalException(f"got signal {number}", signal.Signals(number))
