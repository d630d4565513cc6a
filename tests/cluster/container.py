"""Stands in for a container engine."""

import contextlib
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from .services import resolv_conf
from .tools import DEADLINE, spawn, tool

_DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]


def expand(text, env):
    """Kubernetes' $(NAME) and $$."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[0] == "$$" else env.get(match[1], match[0]),
        text,
    )


def escape(text):
    return text.replace("$", "$$")


def _environment(api, pod, container):
    metadata = pod["metadata"]
    assert not pod["spec"]["enableServiceLinks"], "service links are not imitated"
    fields = {"metadata.name": metadata["name"], "spec.nodeName": pod["spec"]["nodeName"]}
    fields |= {f"metadata.labels['{k}']": v for k, v in metadata.get("labels", {}).items()}
    env = {}
    for entry in container.get("envFrom", []):
        env |= api.secret(metadata["namespace"], entry["secretRef"]["name"])
    for entry in container.get("env", []):
        match entry.get("valueFrom"):
            case None:
                value = expand(entry.get("value", ""), env)
            case {"fieldRef": {"fieldPath": field}}:
                value = fields[field]
            case {"configMapKeyRef": {"name": name, "key": key}}:
                value = api.require("configmaps", metadata["namespace"], name)["data"][key]
            case other:
                raise NotImplementedError(other)
        env[entry["name"]] = value
    return env


def _files(pod, container, address):
    name = pod["metadata"]["name"]
    files = {
        "/etc/resolv.conf": resolv_conf(pod["metadata"]["namespace"]),
        "/etc/hosts": f"127.0.0.1 localhost\n{address} {name}\n",
        "/etc/passwd": "paramd:x:65532:65532::/nonexistent:/bin/false\n",
    }
    # The limit is shown as cgroup v2 would show it, but not enforced.
    if limit := container["resources"].get("limits", {}).get("memory"):
        unit = {"Mi": 1 << 20, "Gi": 1 << 30}[limit[-2:]]
        files["/sys/fs/cgroup/memory.max"] = f"{int(limit[:-2]) * unit}\n"
    return files


def _mounts(image, container, volumes):
    mounts = [(source, path, True) for path, source in image.paths.items()]
    mounts += [(path, path, False) for path in _DEVICES]
    mounts += [
        (str(volumes[each["name"]]), each["mountPath"], each.get("readOnly", False))
        for each in container.get("volumeMounts", [])
    ]
    # Outer ones first: the checkout may be under a volume's path, such as /tmp.
    return sorted(mounts, key=lambda mount: mount[1])


def _handles(pid, number):
    """Whether the process blocks or catches the signal."""
    status = Path(f"/proc/{pid}/status").read_text()
    masks = re.findall(r"^Sig(?:Blk|Cgt):\s*(\w+)", status, re.MULTILINE)
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


class Container:
    """One run of a container, as process 1 of its own namespaces, in its pod's network."""

    def __init__(self, api, pod, spec, sandbox, command=None):
        image, env = sandbox.images[spec["image"]], _environment(api, pod, spec)
        security = pod["spec"]["securityContext"] | spec["securityContext"]
        assert security["readOnlyRootFilesystem"] and security["runAsUser"] != 0
        folder = Path(tempfile.mkdtemp(prefix=f"{spec['name']}-", dir=sandbox.folder))
        (folder / "root").mkdir()
        description = {
            "root": str(folder / "root"),
            "files": _files(pod, spec, sandbox.address),
            "mounts": _mounts(image, spec, sandbox.volumes),
            "hostname": pod["metadata"]["name"],
            "user": security["runAsUser"],
            "group": security["runAsGroup"],
            "extra_group": security.get("fsGroup", security["runAsGroup"]),
            "command": command or [expand(w, env) for w in spec["command"] + spec.get("args", [])],
            "env": image.env | env,
        }
        (folder / "spec.json").write_text(json.dumps(description))
        self._log = folder / "log"
        self._terminated = self.killed_on_purpose = False
        self._process = spawn(
            "nsenter",
            f"--net={sandbox.network}",
            *[tool("unshare"), "--mount", "--uts", "--ipc", "--pid", "--kill-child"],
            *[sys.executable, "-I", Path(__file__).with_name("container_init.py")],
            folder / "spec.json",
            log=self._log,
        )

    @property
    def exit_code(self):
        return self._process.poll()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def open_files(self):
        """What process 1's descriptors lead to. Empty if it is not running."""
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            for pid in self._first_process():
                return [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
        return []

    def terminate(self):
        """Sends one SIGTERM over all calls, once process 1 would not miss it.

        A container starts far more slowly here than under an engine.
        """
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            for pid in self._first_process():
                if not self._terminated and _handles(pid, signal.SIGTERM):
                    self._terminated = True
                    os.kill(pid, signal.SIGTERM)

    def wait(self):
        try:
            return self._process.wait(DEADLINE)
        finally:
            self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _first_process(self):
        if self.exit_code is not None:
            return []
        return [child.pid for child in psutil.Process(self._process.pid).children()]
