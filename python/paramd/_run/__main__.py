"""The entry point of paramd-run."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher import api as launcher

from paramd._native import Error
from paramd._patches import bootstrap
from paramd._run.agent import Agent
from paramd._run.messages import RunError, say
from paramd._run.options import Options, parse
from paramd._run.reaper import Reaper
from paramd._run.run import Run
from paramd._run.signals import StopSignals
from paramd._run.verdict import signal_name, status_of_signal
from paramd._upstream import check
from paramd._upstream.patching import replaced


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
        status = 1
        try:
            status = _run_workers(options, run, signals, reaper)
        finally:
            is_saved = run.end(succeeded=status == 0)
    return status or int(not is_saved)


def _run_workers(options: Options, run: Run, signals: StopSignals, reaper: Reaper) -> int:
    """Returns the exit status once the workers are gone. Signals are then ignored."""
    with contextlib.ExitStack() as agents:

        def make_agent(**torch_options: Any) -> Agent:
            agent = Agent(run, options.config, signals, reaper, **torch_options)
            agents.callback(agent.close)
            return agent

        # torch expands "$" in a worker's arguments.
        program, *arguments = options.command
        arguments = [argument.replace("$", "$$") for argument in arguments]
        try:
            try:
                os.environ["PYTHONPATH"] = bootstrap.python_path()
                # launch_agent has no argument for the agent's class.
                with replaced(launcher, "LocalElasticAgent", make_agent):
                    launcher.launch_agent(options.config, program, arguments)
            finally:
                signals.ignore_from_now()
        except SignalException as error:
            say(f"stopped by {signal_name(error.sigval)}")
            return status_of_signal(error.sigval)
        except (DistError, RendezvousError) as error:
            # The lines after the first are a C++ stack.
            cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
            say(f"the rendezvous at {options.config.rdzv_endpoint} failed: {cause}")
            return 1
        except (RunError, Error, OSError, ValueError) as error:
            say(str(error))
            return error.status if isinstance(error, RunError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
