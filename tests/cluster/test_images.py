"""The images of `make images`, each by itself."""

import os
import re
import subprocess

import pytest

from .images import DAEMON, TRAINER, config_of, new_container
from .tools import DEADLINE, tool

TOOLS = ["cc", "c++", "cmake", "make", "ninja", "git", "protoc", "uv", "ruff", "mypy", "pytest"]


@pytest.fixture(autouse=True)
def only_if_built(pytestconfig):
    if not pytestconfig.option.images:
        pytest.skip("building the images takes long, so this is left to `make test-images`")


def shell(image, script, *words):
    """Runs as the image's user, with its variables, and with no network but a new loopback."""
    with new_container(image) as container:
        command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command += [tool("buildah"), "run", "--isolation=chroot", container]
        result = subprocess.run(
            [*command, "sh", "-ec", script, "sh", *words],
            env={"PATH": f"{os.defpath}:/usr/sbin"},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_daemon_starts_without_arguments_and_stops_cleanly():
    config = config_of(DAEMON)
    script = 'id -u; "$@" & paramctl status --wait --timeout 30; kill $!; wait $!'
    output = shell(DAEMON, script, *config["Entrypoint"], *config.get("Cmd", []))
    assert output.startswith("65532\nparamd listening on 127.0.0.1:7070\n")


def test_the_trainers_own_command_trains():
    assert "loss" in shell(TRAINER, '"$@"', *config_of(TRAINER)["Cmd"])


def test_the_trainer_has_every_adapter_and_the_launcher():
    imports = "import paramd.accelerate, paramd.lightning, paramd.transformers, peft, trl"
    assert "--nproc-per-node" in shell(TRAINER, f"python -c '{imports}'; paramd-run --help")


def test_the_trainers_scratch_files_go_to_the_one_folder_that_a_pod_may_write():
    ask = "from paramd._tensors import mappings; print(mappings.scratch_directory())"
    assert shell(TRAINER, 'python -c "$1"', ask) == "/tmp\n"


@pytest.mark.parametrize(("image", "more"), [(DAEMON, ["python3"]), (TRAINER, [])])
def test_no_image_has_development_tools(image, more):
    found = shell(image, "for each; do command -v $each || true; done", *TOOLS, *more, "paramctl")
    assert [os.path.basename(each) for each in found.split()] == ["paramctl"]


@pytest.mark.parametrize(
    ("image", "folder", "more"),
    [
        (DAEMON, "/usr/local/share/doc/paramd/notices", []),
        (TRAINER, ".venv/lib/*/site-packages/paramd/notices", ["nanobind"]),
    ],
)
def test_the_images_carry_their_libraries_notices(image, folder, more):
    names = shell(image, f"cd {folder}; grep -rli copyright .")
    for library in ["grpc", "rocksdb", "cli11", "nlohmann", "common-licenses/LGPL", *more]:
        assert re.search(library, names), library
