"""Finds paramd and paramctl, calls paramctl, and handles the daemons' security flags."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from paramd._native import Error


def find_program(name: str) -> str:
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        raise Error(f"the {name} program is neither in {folders[0]} nor on PATH")
    return program


def ask(address: str | None, timeout: float, *words: str) -> subprocess.CompletedProcess[str]:
    """Runs `paramctl --json`, because a process that has used gRPC itself cannot fork trainers."""
    options = [] if address is None else ["--address", address]
    options += ["--timeout", str(min(timeout, 1e7)), "--json"]
    result = subprocess.run(
        [find_program("paramctl"), *options, *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    result.stderr = result.stderr.strip().removeprefix("paramctl: ")
    return result


def make_credentials(folder: Path, hosts: Sequence[str]) -> list[str]:
    """Fills `folder` for daemons at `hosts` and their clients. Returns the daemons' arguments."""
    result = ask(None, 1, "credentials", "--", os.fspath(folder), *hosts)
    if result.returncode != 0:
        raise Error(result.stderr)
    files = {"tls-cert": "tls.crt", "tls-key": "tls.key", "tls-ca": "ca.crt", "token-file": "token"}
    return [f"--{flag}={folder.absolute() / name}" for flag, name in files.items()]


def flag_names(daemon_args: Sequence[str]) -> set[str]:
    return {str(word).partition("=")[0] for word in daemon_args}


def flag_value(daemon_args: Sequence[str], flag: str) -> str | None:
    words = [str(word) for word in daemon_args]
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, has_value, value = word.partition("=")
        if name == flag:
            return value if has_value else following
    return None


def without_flag(daemon_args: Sequence[str], flag: str) -> list[str]:
    """Leaves out the flag's value too."""
    words = [str(word) for word in daemon_args]
    pairs = itertools.pairwise(["", *words])
    return [word for before, word in pairs if flag not in (before, word.partition("=")[0])]


def wants_credentials(daemon_args: Sequence[str]) -> bool:
    """Whether these arguments, or this process's environment, give daemons TLS or tokens."""
    inherited = os.environ.get("PARAMD_TLS_CA") or os.environ.get("PARAMD_TOKEN_FILE")
    return bool(inherited or flag_names(daemon_args) & {"--tls-ca", "--token-file"})
