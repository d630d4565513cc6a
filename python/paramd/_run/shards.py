"""The shards that a launcher starts itself, and their folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import torch

from paramd._cluster import LocalCluster, flag_names, make_credentials, wants_credentials
from paramd._native import Error, is_gpu_exclusive, usable_cores, usable_memory_bytes
from paramd._run.messages import RunError, say
from paramd._run.options import Options

_MAX_DEFAULT_CPU_SHARDS = 8
CLIENT_FILES = ("ca.crt", "token")  # Other nodes get these. The shards' key stays on their node.


class Shards:
    def __init__(self, options: Options, host: str) -> None:
        cores = usable_cores()
        gpus = torch.cuda.device_count() if torch.version.cuda else 0
        devices = choose_devices(options, cores, gpus)
        arguments = daemon_arguments(
            options.shard_args, devices, cores, usable_memory_bytes(), gpus
        )
        self.credentials = _choose_credentials(arguments)
        is_open = "--insecure" in flag_names(arguments) and not self.credentials
        self.own_credentials: Path | None = None  # It is set if they were made for this run.
        self._is_ours = options.data_dir is None
        self.data_dir = (options.data_dir or _new_folder()).absolute()
        try:
            self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            if options.config.max_nodes > 1 and not (self.credentials or is_open):
                self.credentials = tempfile.mkdtemp(prefix="credentials-", dir=self.data_dir)
                self.own_credentials = Path(self.credentials)
                arguments += make_credentials(self.own_credentials, [host.strip("[]")])
            self.cluster = LocalCluster(
                len(devices),
                self.data_dir,
                device=devices,
                host=host,
                daemon_args=arguments,
                credentials=self.credentials,
            )
        except BaseException as error:
            self._clean_up(keeps_jobs=not self._is_ours)
            if not isinstance(error, Error | OSError | ValueError):
                raise
            chose_gpus = not options.shard_devices and gpus > 0
            remedy = "; --shard-device cpu keeps them off the GPUs" if chose_gpus else ""
            raise RunError(f"the shards did not start: {error}{remedy}") from None
        self.address = self.cluster.address
        counted = "1 shard" if len(devices) == 1 else f"{len(devices)} shards"
        self.description = (
            f"{counted} ({', '.join(dict.fromkeys(devices))}) "
            f"at {self.address}{' without authentication' if is_open else ''}, "
            f"with data in {self.data_dir}"
        )

    def client_files(self) -> dict[str, str] | None:
        """Returns what trainers need of the credentials, if those were made for this run."""
        folder = self.own_credentials
        return {name: (folder / name).read_text() for name in CLIENT_FILES} if folder else None

    def stop(self, *, is_needed: bool) -> bool:
        """Saves the jobs, if they are needed or the folder is the user's.

        Returns False if that fails. The daemons then keep the jobs in memory, and go on trying.
        """
        keep = is_needed or not self._is_ours
        try:
            self.cluster.close(save=keep)
        except Error as error:
            if keep:
                say(str(error))
                return False
        self._clean_up(keeps_jobs=keep)
        return True

    def _clean_up(self, *, keeps_jobs: bool) -> None:
        if folder := self.own_credentials if keeps_jobs else self.data_dir:
            shutil.rmtree(folder, ignore_errors=True)


def choose_devices(options: Options, cores: int, gpus: int) -> list[str]:
    """Returns a device for each shard."""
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


def _new_folder() -> Path:
    # Checkpoints link to snapshot files, which needs one file system, and /tmp may be memory.
    try:
        folder = Path(tempfile.mkdtemp(prefix="paramd-data-", dir=os.curdir))
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="paramd-data-"))
    (folder / ".gitignore").write_text("*\n")
    return folder
