"""Takes one pod through its life as the kubelet would, and reports it to the API server."""

import concurrent.futures
import contextlib
import math
import time
from pathlib import Path
from typing import NamedTuple

from .api import NotYetError, ignoring_stale
from .container import Container
from .network import pod_network, unplug
from .probes import Probes
from .tools import CommandError
from .volumes import Volumes


class Sandbox(NamedTuple):
    folder: Path
    address: str
    network: str
    volumes: dict
    images: dict


class Pod:
    """It lives in a thread of its own. `life` is done once nothing of it runs."""

    def __init__(self, api, manifest, folder, images):
        metadata = manifest["metadata"]
        self.namespace, self.name, self.uid = (metadata[k] for k in ("namespace", "name", "uid"))
        self.manifest = manifest
        self.node = manifest["spec"]["nodeName"]
        self.vanished = False
        self.sandbox = None
        self._api, self._folder, self._images = api, folder, images
        self._specs = {each["name"]: each for each in manifest["spec"]["containers"]}
        self._runs = {name: [] for name in self._specs}
        self._probes = {}
        self._volumes = Volumes(api, manifest, folder / "volumes")
        self._reported = None
        self._kill_at = math.inf
        thread = concurrent.futures.ThreadPoolExecutor(1)
        self.life = thread.submit(self._live)
        thread.shutdown(wait=False)

    @property
    def log(self):
        return "".join(run.log for run in self._all_runs())

    @property
    def exit_codes(self):
        """Of each run of the first container. One that still runs has None."""
        return [run.exit_code for run in next(iter(self._runs.values()))]

    @property
    def failures(self):
        """The containers that have ended badly, other than by a test's hand, with their codes."""
        return [
            (name, run.exit_code)
            for name, runs in self._runs.items()
            for run in runs
            if run.exit_code and not run.killed_on_purpose
        ]

    def holds_memory(self, container):
        return any("memfd:" in each for each in self._runs[container][-1].open_files())

    def kill(self, container):
        """Ends all of a container's processes at once, as an OOM kill does."""
        run = self._runs[container][-1]
        run.killed_on_purpose = True
        run.kill()

    def vanish(self):
        """Ends it as a power cut would, without a word to its peers or to the API server."""
        self.vanished = True
        self.life.result()

    def stop(self, grace_seconds):
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def exec(self, *command):
        """Like kubectl exec: with the first container's user, variables, volumes and network."""
        spec = self.manifest["spec"]["containers"][0]
        run = Container(self._api, self.manifest, spec, self.sandbox, list(map(str, command)))
        if run.wait() != 0:
            raise CommandError(run.log)
        return run.log

    def _all_runs(self):
        return [run for runs in self._runs.values() for run in runs]

    def _live(self):
        self._folder.mkdir(parents=True)
        if (volumes := self._wait_for_images_and_volumes()) is None:
            return
        with pod_network() as (address, network):
            self.sandbox = Sandbox(self._folder, address, network, volumes, self._images)
            try:
                self._run_containers()
            finally:
                for run in self._all_runs():
                    run.kill()

    def _wait_for_images_and_volumes(self):
        while self._kill_at == math.inf:
            if all(spec["image"] in self._images for spec in self._specs.values()):
                with contextlib.suppress(NotYetError):
                    return self._volumes.set_up()
            time.sleep(0.2)
        return None

    def _run_containers(self):
        for name in self._specs:
            self._start(name)
        while (status := self._status())["phase"] == "Running":
            self._report(status)
            time.sleep(0.2)
            if self.vanished:
                unplug(self.sandbox.network)
                for name in self._specs:
                    self.kill(name)
                return
            if self._kill_at < math.inf:
                self._shut_down()
                continue
            with contextlib.suppress(NotYetError):
                self._volumes.refresh()
            for name in self._specs:
                with contextlib.suppress(NotYetError):
                    self._tend(name)
        self._report(status)

    def _start(self, name):
        spec = self._specs[name]
        self._runs[name].append(Container(self._api, self.manifest, spec, self.sandbox))
        self._probes[name] = Probes(self.sandbox.address, spec)

    def _tend(self, name):
        runs = self._runs[name]
        if runs[-1].exit_code is None:
            self._probes[name].update()
            if self._probes[name].failed:
                runs[-1].kill()
        elif self._restarts_after(runs[-1].exit_code):
            time.sleep(min(len(runs), 3))  # A short back-off.
            self._start(name)

    def _shut_down(self):
        for run in self._all_runs():
            if time.monotonic() >= self._kill_at:
                run.kill()
            else:
                run.terminate()

    def _restarts_after(self, code):
        policy = "Never" if self._kill_at < math.inf else self.manifest["spec"]["restartPolicy"]
        return policy == "Always" or (policy == "OnFailure" and code != 0)

    def _status(self):
        codes = {name: runs[-1].exit_code for name, runs in self._runs.items()}
        if any(code is None or self._restarts_after(code) for code in codes.values()):
            phase = "Running"
        else:
            phase = "Failed" if any(codes.values()) else "Succeeded"
        ready = all(code is None and self._probes[name].ready for name, code in codes.items())
        return {
            "phase": phase,
            "podIP": self.sandbox.address,
            "podIPs": [{"ip": self.sandbox.address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }

    def _report(self, status):
        if status != self._reported:
            body = {"metadata": {"uid": self.uid}, "status": status}
            with ignoring_stale():
                self._api.patch("pods", self.namespace, f"{self.name}/status", body)
            self._reported = status
