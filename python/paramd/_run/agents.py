"""Runs one agent after another, for as long as the rendezvous store's host gets replaced."""

from __future__ import annotations

import time
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.launcher import api as launcher

from paramd._run import network
from paramd._run.agent import Agent
from paramd._run.messages import RunError, say
from paramd._run.options import Options
from paramd._run.reaper import Reaper
from paramd._run.run import Run
from paramd._run.signals import StopSignals
from paramd._upstream.patching import replaced


class Agents:
    """The daemons belong to the Run, so they outlast the agents. Call `close` in any case."""

    def __init__(self, options: Options, run: Run, signals: StopSignals, reaper: Reaper) -> None:
        self._options, self._run, self._signals, self._reaper = options, run, signals, reaper
        self._agent: Agent | None = None

    def run(self) -> None:
        """Returns once the workers have succeeded on all nodes."""
        config = self._options.config
        timeout = float(config.rdzv_configs["timeout"])
        deadline, counted = 0.0, None
        while True:
            try:
                return self._launch()
            except (DistError, RendezvousConnectionError) as error:
                agent, endpoint = self._agent, network.endpoint(config)
                if agent is None or agent.has_ended_for_all or not self._run.outlasts_its_host:
                    raise
                failure = describe_failure(self._options, error)
            assert endpoint is not None
            agent.close(may_be_replaced=True)
            if not deadline or (agent.has_started_workers and agent is not counted):
                deadline, counted = time.monotonic() + timeout, agent
                say(f"{failure}; waiting up to {timeout:g} s for the first node or its replacement")
            if not network.wait_for_listener(endpoint, deadline):
                raise RunError(f"the first node was not replaced within {timeout:g} s")

    def close(self, *, may_be_replaced: bool) -> None:
        if self._agent is not None:
            self._agent.close(may_be_replaced=may_be_replaced)

    def _launch(self) -> None:
        config = self._options.config

        def make_agent(**torch_options: Any) -> Agent:
            previous = self._agent
            self._agent = Agent(
                self._run, config, self._signals, self._reaper, previous, **torch_options
            )
            return self._agent

        # torch expands "$" in a worker's arguments.
        program, *arguments = self._options.command
        arguments = [argument.replace("$", "$$") for argument in arguments]
        # launch_agent has no argument for the agent's class.
        with replaced(launcher, "LocalElasticAgent", make_agent):
            launcher.launch_agent(config, program, arguments)


def describe_failure(options: Options, error: Exception) -> str:
    # The lines after the first are a C++ stack.
    cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    return f"the rendezvous at {options.config.rdzv_endpoint} failed: {cause}"
