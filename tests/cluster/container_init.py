"""A container's first process: builds a read-only root, drops privileges and runs the command.

It takes a JSON file that container.py writes, and is already in namespaces of its own.
"""

import ctypes
import json
import os
import socket
import sys
from pathlib import Path

MS_RDONLY, MS_REMOUNT, MS_BIND = 1, 32, 4096
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    source, target, kind, options = map(os.fsencode, (source, target, kind, options))
    if libc.mount(source, target, kind, ctypes.c_ulong(flags), options) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


def main(spec):
    os.umask(0o022)
    root = Path(spec["root"])
    mount("tmpfs", root, "tmpfs", options="mode=755")

    def inside(path):
        target = root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    for path, text in spec["files"].items():
        inside(path).write_text(text)
    for source, path, read_only in spec["mounts"]:
        target = inside(path)
        if not target.exists():
            target.mkdir() if os.path.isdir(source) else target.touch()
        mount(source, target, flags=MS_BIND)
        if read_only:
            mount("", target, flags=MS_REMOUNT | MS_BIND | MS_RDONLY)
    for path, kind in [("/proc", "proc"), ("/dev/shm", "tmpfs")]:
        inside(path).mkdir()
        mount(kind, inside(path), kind)
    mount("", root, flags=MS_REMOUNT | MS_BIND | MS_RDONLY)

    socket.sethostname(spec["hostname"])
    os.chroot(root)
    os.chdir("/")
    privileges = [
        f"--reuid={spec['user']}",
        f"--regid={spec['group']}",
        f"--groups={spec['extra_group']}",
        "--bounding-set=-all",
        "--no-new-privs",
        "--pdeathsig=keep",
    ]
    os.execvpe("setpriv", ["setpriv", *privileges, "--", *spec["command"]], spec["env"])


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
