"""The entry point of paramd-run."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import tempfile
from pathlib import Path

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousError

from paramd._native import Error
from paramd._patches import bootstrap
from paramd._run.agents import Agents, describe_failure
from paramd._run.launch import ReplacedError
from paramd._run.messages import RunError, say
from paramd._run.options import Options, parse
from paramd._run.reaper import Reaper
from paramd._run.run import Run
from paramd._run.signals import StopSignals
from paramd._run.verdict import signal_name, status_of_signal
from paramd._upstream import check


def main() -> int:
    try:
        check("launcher")
        options = parse(sys.argv[1:])
        signals = StopSignals(options.config.signals_to_handle)
    except (RunError, Error) as error:
        say(str(error))
        return error.status if isinstance(error, RunError) else 1
    options.config.signals_to_handle = signals.names
    private_folder = Path(tempfile.mkdtemp(prefix="paramd-run-"))
    # systemd-tmpfiles spares a locked folder, however long the run lasts.
    fcntl.flock(os.open(private_folder, os.O_RDONLY), fcntl.LOCK_SH)
    with contextlib.closing(Reaper(private_folder)) as reaper:
        run = Run(options, private_folder)
        # They hold the rendezvous store, which must not make way for a new one during the save.
        agents = Agents(options, run, signals, reaper)
        status = 1
        try:
            status = _run_workers(options, run, signals, agents)
        finally:
            is_saved = run.end(succeeded=status == 0)
    return status or int(not is_saved)


def _run_workers(options: Options, run: Run, signals: StopSignals, agents: Agents) -> int:
    """Returns the exit status once the workers are gone. Signals are then ignored."""
    may_be_replaced = False
    try:
        try:
            os.environ["PYTHONPATH"] = bootstrap.python_path()
            agents.run()
        finally:
            signals.ignore_from_now()
    except SignalException as error:
        say(f"stopped by {signal_name(error.sigval)}")
        run.ends_everywhere = False
        # Ctrl-C is meant for the run, but a scheduler's signal may be meant for this node alone.
        may_be_replaced = error.sigval != signal.SIGINT
        return status_of_signal(error.sigval)
    except (DistError, RendezvousError) as error:
        say(describe_failure(options, error))
        return 1
    except (RunError, Error, OSError, ValueError) as error:
        say(str(error))
        run.ends_everywhere = not isinstance(error, ReplacedError)
        return error.status if isinstance(error, RunError) else 1
    finally:
        agents.close(may_be_replaced=may_be_replaced)
    return 0


if __name__ == "__main__":
    sys.exit(main())
