"""What pods run from: the images of `make images`, or this machine's /usr and this checkout."""

import contextlib
import json
import os
import sys
import sysconfig
import tomllib
from pathlib import Path
from typing import NamedTuple

from .tools import ROOT, run

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
DAEMON, TRAINER = f"paramd:{VERSION}", f"paramd-trainer:{VERSION}"

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"]


class Image(NamedTuple):
    paths: dict  # Where each of its folders and files is on this machine.
    env: dict


def stand_ins():
    paths = {*_SYSTEM, str(ROOT), sys.prefix, sys.base_prefix}
    image = Image(
        {path: path for path in paths if os.path.exists(path)},
        {"PATH": f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"},
    )
    return {DAEMON: image, TRAINER: image}


def buildah(*words):
    return run("buildah", *words, env={"PATH": os.defpath}).strip()


def config_of(name):
    return json.loads(buildah("inspect", "--type=image", name))["OCIv1"]["config"]


@contextlib.contextmanager
def new_container(name):
    container = buildah("from", "--pull-never", name)
    try:
        yield container
    finally:
        buildah("rm", container)


@contextlib.contextmanager
def built():
    with contextlib.ExitStack() as stack:
        images = {}
        for name in (DAEMON, TRAINER):
            root = buildah("mount", stack.enter_context(new_container(name)))
            paths = {path: root + path for path in [*_SYSTEM, "/opt"]}
            images[name] = Image(paths, dict(each.split("=", 1) for each in config_of(name)["Env"]))
        scripts = str(Path(__file__).parent)
        images[TRAINER].paths[scripts] = scripts
        yield images
