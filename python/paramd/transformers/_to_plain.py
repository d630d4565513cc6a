"""Turns a checkpoint of paramd's Trainer into one that a plain Trainer resumes."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.snapshot_record import SnapshotRecord
from paramd._io import snapshot
from paramd._io.checkpoint import SavedTensor
from paramd._model import stored_state
from paramd._model.shard_optimizer import MOMENTS, ShardOptimizer
from paramd._native import Error, Group, PortableSnapshot
from paramd.transformers._checkpoints import OPTIMIZER_FILE, SCHEDULER_FILE, record_of

# It says how a plain optimizer would hold the state: its "groups", with their parameters' names
# under "params", and the snapshot's part for each key of a state under "moments".
LAYOUT_FILE = "paramd-optimizer.json"
_SCALER_FILE = "scaler.pt"


def write_layout(trainer: Any, managed: ManagedJob, folder: Path, is_configured: bool) -> None:
    """`is_configured` says that the optimizer is a DeepSpeed config's, which has only one group."""
    assert managed.optimizer is not None and managed.job._optimizers is not None
    names = {id(entry.parameter): entry.name for entry in managed.job._layout.entries}
    groups = [
        group | {"params": [names.get(id(each)) for each in group["params"]]}
        for group in managed.optimizer.param_groups
    ]
    if is_configured and len(groups) == 1:
        decayed, listed = set(trainer.get_decay_parameter_names(trainer.model)), groups[0]["params"]
        halves = ([x for x in listed if (x in decayed) == wanted] for wanted in (True, False))
        groups = [groups[0] | {"params": half} for half in halves]
    member, moments = managed.job._optimizers.members[managed.optimizer], {}
    if isinstance(member, ShardOptimizer):
        moments = member.dialect.state_from_torch(dict(MOMENTS[member.kind]), 0)
    layout = {"groups": groups, "moments": {k: x for k, x in moments.items() if k != "step"}}
    (folder / LAYOUT_FILE).write_text(json.dumps(layout, default=_plain_value), encoding="utf-8")


def _plain_value(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else None


def convert(source: Path, target: Path) -> None:
    """Leaves `source` as it is. `target` appears only once it is whole."""
    if (record := record_of(source)) is None:
        raise Error(f"{source} is not a checkpoint of paramd's Trainer with an optimizer's state")
    if target.exists():
        raise Error(f"{target} exists already")
    if not snapshot.is_checkpoint(source):
        raise Error(
            f"{source} has no copy of its snapshot. Resume from it under paramd-run, on the "
            "cluster that wrote it, and convert the next checkpoint"
        )
    saved = {name: each for each in snapshot.read(source).tensors for name in each.names}
    layout = _layout_of(source, record)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".paramd-") as scratch:
        ours = shutil.ignore_patterns(snapshot.SUBFOLDER, "paramd.json", LAYOUT_FILE)
        into = Path(shutil.copytree(source, Path(scratch, "checkpoint"), ignore=ours))
        torch.save(_optimizer_state(layout, saved), into / OPTIMIZER_FILE)
        for file in into.glob("*.safetensors"):
            _widen(file, saved)
        _convert_schedule(into / SCHEDULER_FILE, len(layout["groups"]))
        if (file := into / _SCALER_FILE).is_file() and "clean_steps" in torch.load(file):
            file.unlink()  # It is a config's. A plain run starts its own scaler.
        if (into / "rng_state_0.pth").is_file():
            shutil.copyfile(into / "rng_state_0.pth", into / "rng_state.pth")
        into.rename(target)


def _layout_of(folder: Path, record: SnapshotRecord) -> dict[str, Any]:
    if (folder / LAYOUT_FILE).is_file():
        return json.loads((folder / LAYOUT_FILE).read_bytes())  # type: ignore[no-any-return]
    # The checkpoints of 0.1.0 lack the file. Their groups are in the model's order.
    stored = PortableSnapshot(folder / snapshot.SUBFOLDER)
    assert stored.optimizer is not None
    groups = [
        _torch_options(stored.state.groups[number])
        | rates
        | {"params": [x["names"][0] for x in stored.tensors if x["group"] == number]}
        for number, rates in enumerate(record.groups)
    ]
    return {"groups": groups, "moments": MOMENTS[stored.optimizer]}


def _torch_options(group: Group) -> dict[str, Any]:
    """Returns the options of every optimizer that the shards run. Each ignores the others'."""
    same = ("lr", "weight_decay", "eps", "momentum", "nesterov", "lr_decay")
    return {name: getattr(group, name) for name in same} | {
        "betas": (group.beta1, group.beta2),
        "decoupled_weight_decay": group.decoupled_decay,
        "dampening": 0,
    }


def _optimizer_state(layout: dict[str, Any], saved: dict[str, SavedTensor]) -> dict[str, Any]:
    state, groups, count = {}, [], 0
    for group in layout["groups"]:
        for number, tensor in enumerate(map(saved.get, group["params"]), count):
            if tensor is not None and "state" in tensor.parts:
                state[number] = stored_state.load(tensor.parts["state"]())["states"][0]
            elif tensor is not None and tensor.steps and layout["moments"]:
                moments = {key: tensor.parts[part]() for key, part in layout["moments"].items()}
                state[number] = {"step": tensor.steps} | moments
        numbers = list(range(count, count := count + len(group["params"])))
        options = {key: tuple(x) if isinstance(x, list) else x for key, x in group.items()}
        groups.append(options | {"params": numbers})
    return {"state": state, "param_groups": groups}


def _widen(file: Path, saved: dict[str, SavedTensor]) -> None:
    """Puts the masters in place of 16-bit weights, where the file has the model's own names."""
    tensors = load_file(file)
    masters: dict[str, Callable[[], Tensor]] = {
        name: saved[name].parts["weight"]
        for name, values in tensors.items()
        if name in saved and saved[name].is_trained and saved[name].shape == values.shape
        if values.dtype is not torch.float32
    }
    if masters:
        tensors |= {name: read() for name, read in masters.items()}
        save_file(tensors, widened := file.with_suffix(".new"), {"format": "pt"})
        widened.replace(file)


def _convert_schedule(file: Path, group_count: int) -> None:
    state = torch.load(file)
    if state.keys() == {"last_epoch"}:  # A config's. The plain run has a schedule of its own.
        state |= {"_step_count": state["last_epoch"] + 1, "lr_lambdas": [None]}
    for key in state.keys() & {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs"}:
        if len(state[key]) == 1:
            state[key] = state[key] * group_count
    torch.save(state, file)
