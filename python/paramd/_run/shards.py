"""The shards that a launcher starts on its own node, and their folder."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from paramd._cluster import NodeDaemons, flag_names, flag_value, make_credentials, wants_credentials
from paramd._native import Error, is_gpu_exclusive, usable_cores, usable_memory_bytes
from paramd._run.credentials import Security, write_client_files
from paramd._run.messages import RunError, say
from paramd._run.options import Options

_MAX_DEFAULT_CPU_SHARDS = 8


class Shards:
    """It has a folder and credentials from the start, and daemons once `cluster` is told to."""

    def __init__(
        self, options: Options, devices: list[str], host: str, predecessors_folder: str = ""
    ) -> None:
        self._devices, self.host = devices, host.strip("[]")
        self._chose_gpus = not options.shard_devices and count_gpus() > 0
        self._arguments = daemon_arguments(
            options.shard_args, devices, usable_cores(), usable_memory_bytes(), count_gpus()
        )
        self._node = flag_value(self._arguments, "--node") or os.environ.get("PARAMD_NODE")
        if options.config.max_nodes > 1 and not self._node:
            # Each launcher's daemons are lost together, even if two launchers share a host's name.
            self._node = f"{socket.gethostname()}-{secrets.token_hex(3)}"
            self._arguments.append(f"--node={self._node}")
        self._credentials = _choose_credentials(self._arguments)
        self._own_credentials: Path | None = None  # It is set if they were made for this run.
        self._security_arguments: list[str] = []  # These name the files in that folder.
        self.given_snapshot_dir = flag_value(self._arguments, "--snapshot-dir")
        self._is_ours = options.data_dir is None
        self._is_inherited = bool(predecessors_folder)
        self.data_dir = (options.data_dir or _default_folder(predecessors_folder)).absolute()
        self.authority = ""  # The certificate that signed this node's own.
        try:
            with self.starting():
                self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                if Security.of(options) is Security.MADE:
                    self._make_credentials()
                self.cluster = self._new_group()
        except BaseException:
            self._clean_up(keeps_jobs=self._is_inherited)
            raise

    @property
    def home(self) -> Path | str:
        """Where the user finds the jobs, if shard 0 is here."""
        return self.given_snapshot_dir or self.data_dir

    def describe(self) -> str:
        count = len(self._devices)
        counted = "1 shard" if count == 1 else f"{count} shards"
        return f"{counted} ({', '.join(dict.fromkeys(self._devices))})"

    def trust(self, authorities: str, token: str) -> None:
        """The daemons read these again for each call, so they may be running."""
        if self._own_credentials is not None:
            write_client_files(self._own_credentials, authorities, token)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Turns the body's errors into the run's."""
        try:
            yield
        except (Error, OSError, ValueError) as error:
            remedy = "; --shard-device cpu keeps them off the GPUs" if self._chose_gpus else ""
            raise RunError(f"the shards did not start: {error}{remedy}") from None

    def start_over(self, *, save: bool) -> None:
        """Stops the daemons, so that others can be started in the same folder."""
        self.cluster.close(save=save)
        self.cluster = self._new_group()

    def move_to(self, host: str) -> None:
        """Like `start_over`, with the jobs saved. The next daemons listen at `host`."""
        with self.starting():
            self.cluster.close(save=True)
            self.host = host.strip("[]")
            if self._own_credentials is not None:
                shutil.rmtree(self._own_credentials)
                self._make_credentials()
            self.cluster = self._new_group()

    def stop(self, *, is_needed: bool) -> bool:
        """For shard 0's node. Saves the jobs, if they are needed or their place is the user's.

        Returns False if that fails. The daemons then keep the jobs in memory, and go on trying.
        """
        save = is_needed or not self._is_ours or self.given_snapshot_dir is not None
        return self._close(save=save, keeps_jobs=is_needed)

    def follow(self, *, run_is_over: bool) -> bool:
        """Like `stop`, for any other node. Its folder holds no job."""
        self.cluster.await_turn_to_stop(run_is_over=run_is_over)
        return self._close(save=True, keeps_jobs=False)

    def _close(self, *, save: bool, keeps_jobs: bool) -> bool:
        try:
            self.cluster.close(save=save)
        except Error as error:
            if save:
                say(str(error))
                return False
        self._clean_up(keeps_jobs=keeps_jobs)
        return True

    def _make_credentials(self) -> None:
        self._credentials = tempfile.mkdtemp(prefix="credentials-", dir=self.data_dir)
        self._own_credentials = Path(self._credentials)
        self._security_arguments = make_credentials(self._own_credentials, [self.host])
        self.authority = (self._own_credentials / "ca.crt").read_text()

    def _new_group(self) -> NodeDaemons:
        arguments = self._arguments + self._security_arguments
        return NodeDaemons(
            self.data_dir, self._devices, self.host, arguments, self._credentials, self._node
        )

    def _clean_up(self, *, keeps_jobs: bool) -> None:
        if folder := self._own_credentials if keeps_jobs or not self._is_ours else self.data_dir:
            shutil.rmtree(folder, ignore_errors=True)


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.version.cuda else 0


def choose_devices(options: Options, cores: int, gpus: int) -> list[str]:
    """Returns a device for each of this node's shards."""
    if options.shards == 0:
        return []
    workers = options.config.nproc_per_node
    devices = options.shard_devices or [f"cuda:{index}" for index in range(min(workers, gpus))]
    if not options.shard_devices and any(map(is_gpu_exclusive, range(len(devices)))):
        say(
            "the shards are on the CPU, which is slower, since the GPUs are in exclusive-process "
            "mode and so cannot be shared with the workers. `nvidia-smi -c 0` ends that mode; "
            "--shard-device names spare GPUs, or the workers' own under MPS"
        )
        devices = []
    if devices in ([], ["cpu"]):
        # A shard's update uses all of its cores, so more shards only help to receive gradients.
        default = max(1, min(workers, cores // 2, _MAX_DEFAULT_CPU_SHARDS))
        return ["cpu"] * (options.shards or default)
    return [devices[index % len(devices)] for index in range(options.shards or len(devices))]


def daemon_arguments(
    given: list[str], devices: list[str], cores: int, memory: int, gpus: int
) -> list[str]:
    """Adds defaults for daemons that share the cores and the memory, and a GPU with a worker."""
    defaults = {
        "--threads": max(1, cores // len(devices)),
        "--memory-limit": memory // 10 * 9 // len(devices),
    }
    # A GPU that does not exist is for the daemon to report.
    shares = [
        torch.cuda.get_device_properties(device).total_memory // 2 // devices.count(device)
        for device in set(devices)
        if device != "cpu" and int(device.removeprefix("cuda:")) < gpus
    ]
    if shares:
        defaults["--gpu-memory-limit"] = min(shares)
    named = flag_names(given) | {flag for flag in defaults if os.environ.get(_variable_of(flag))}
    return [*given, *(f"{name}={value}" for name, value in defaults.items() if name not in named)]


def _variable_of(flag: str) -> str:
    return "PARAMD_" + flag.removeprefix("--").replace("-", "_").upper()


def _choose_credentials(arguments: list[str]) -> str:
    """Returns "" if the shards want none, since $PARAMD_CREDENTIALS is then another cluster's."""
    if not wants_credentials(arguments):
        return ""
    if credentials := os.environ.get("PARAMD_CREDENTIALS"):
        return credentials
    raise RunError("the shards get TLS or tokens, so the run needs PARAMD_CREDENTIALS")


def _default_folder(predecessors: str) -> Path:
    """A replacement of the first node goes on in its predecessor's folder, if it sees that."""
    left = Path(Path(predecessors).name)
    if left.name.startswith("paramd-data-") and left.is_dir() and left.stat().st_uid == os.getuid():
        return left
    # Checkpoints link to snapshot files, which needs one file system, and /tmp may be memory.
    try:
        folder = Path(tempfile.mkdtemp(prefix="paramd-data-", dir=os.curdir))
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="paramd-data-"))
    (folder / ".gitignore").write_text("*\n")
    return folder
