"""The table agrees with the installed libraries, with the pins and with the package's source."""

import ast
import re
import subprocess
import sys
from ast import Constant
from pathlib import Path

import pytest
import torch

import older_releases
import paramd
import peer
import private_names
import upstream_rows
from paramd._upstream import find, names_in_methods
from paramd._upstream.table import TABLE, TESTED, Patched
from upstream_rows import ROWS, check_rows

PINS = Path(__file__).parents[3] / "scripts" / "constraints"
# These are installed only in other environments.
ELSEWHERE = ("deepspeed", "llamafactory", "trl.trainer.ppo_trainer")
NEED_NO_ROW = {
    *("_asdict", "_getframe", "_replace"),  # Python documents these.
    *("_extra_state", "_full_", "_local_", "_logps"),  # These are parts of longer names.
    *("_consolidated_16bit_state_dict", "_zero3_consolidated_16bit_state_dict"),  # We define them.
    "_step_count",  # It is a key of a scheduler's state, which the scheduler may ignore.
    *("_accelerator", "_optimizer", "_run", "_trainer", "_values"),  # These are paramd's own too.
    "_stored_metrics",  # It only tells an older TRL from a newer one.
}


def names_of(row):
    return [name.lstrip(".") for name in row.names.split()]


@pytest.fixture(scope="module")
def installed_rows():
    rows = [row for row in ROWS if not row.owner.startswith(ELSEWHERE)]
    rows = [row for row in rows if torch.version.cuda or row not in TABLE["CUDA kernels"]]
    check_rows(rows)
    return rows


@pytest.fixture(scope="module")
def source():
    return private_names.trees_of(Path(paramd.__file__).parent)


def test_the_newest_pins_have_every_name(installed_rows):
    check_rows([row._replace(since="") for row in installed_rows])


@pytest.mark.slow
def test_deepspeed_has_its_names():
    command = [sys.executable, upstream_rows.__file__, "deepspeed"]
    subprocess.run(command, env=peer.environment(), check=True)


@pytest.mark.slow
def test_the_pins_of_llamafactory_have_their_names(tmp_path):
    # That TRL cannot import its GRPOTrainer and callbacks beside that Transformers.
    packages = ["accelerate", "llamafactory", "peft", "transformers", "trl.trainer.ppo_trainer"]
    python = older_releases.BIN / "python"
    older_releases.run(python, upstream_rows.__file__, *packages, cwd=tmp_path, cache=tmp_path)


def test_the_tested_versions_are_the_pins():
    pins = "\n".join((PINS / name).read_text() for name in ("main.txt", "llamafactory.txt"))
    assert TESTED.keys() == {re.split("[.:]", row.owner)[0] for row in ROWS}
    for package, (_, versions) in TESTED.items():
        project = "pytorch-lightning" if "_" in package else package
        pinned = re.findall(rf"^{project}==(\S+)", pins, re.MULTILINE)
        assert package == "argparse" or versions == list(dict.fromkeys(pinned)), package


def test_every_private_name_in_the_source_has_a_row(installed_rows, source):
    classes = {owner for row in installed_rows if isinstance(owner := find(row.owner), type)}
    members = {name for each in classes for name in (*dir(each), *names_in_methods(each))}
    listed = {word for row in ROWS for word in re.findall(r"\w+", f"{row.owner} {row.names}")}
    found = private_names.foreign_names(source, members)
    assert found - listed - NEED_NO_ROW == set()


def test_every_patch_in_the_source_has_a_row(source):
    patched = {(row.owner, x) for row in ROWS if type(row) is Patched for x in names_of(row)}
    found = set()
    for node in (node for tree in source for node in ast.walk(tree)):
        match node:
            case ast.Call(ast.Name("wrap" | "_wrap"), [Constant(owner), Constant(name), *_]):
                found.add((owner, name))
            case ast.Call(ast.Name("patch"), [Constant(owner)], keywords):
                found.update((owner, keyword.arg) for keyword in keywords)
    assert found
    assert found - patched == set()


def test_every_row_is_used(source):
    words = private_names.words_in(source)
    # deepspeed_access.py puts the names of these refusals together.
    listed = {
        name for row in ROWS for name in names_of(row) if not re.match("safe_.*_local_", name)
    }
    assert listed - words == set()


def test_every_part_is_checked(source):
    checked = {"paramd", "CUDA kernels", "workers"}  # _upstream checks these itself.
    for node in (node for tree in source for node in ast.walk(tree)):
        match node:
            case ast.Call(ast.Name("check") | ast.Attribute(attr="check"), [Constant(part)]):
                checked.add(part)
    assert TABLE.keys() - checked == set()
