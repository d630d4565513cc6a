"""All the optimizers of one job."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from torch import Tensor

from paramd import _native
from paramd._model import huggingface
from paramd._model.dialects import dialect_of
from paramd._model.layout import Entry, Layout
from paramd._model.optimizer import AttachedOptimizer
from paramd._model.shard_optimizer import MOMENTS, ShardOptimizer
from paramd._model.trainer_optimizer import TrainerOptimizer
from paramd._native import Error

if TYPE_CHECKING:
    from paramd._native import _Optimizer, _Part, _TensorData


class Optimizers:
    """The shards run one kind of optimizer for a job: the one that has the most parameters among
    those that they can. The rest run in the trainers. Creating this changes nothing."""

    def __init__(self, layout: Layout) -> None:
        assert layout.groups is not None
        self.groups = layout.groups
        dialects = {each: dialect_of(each) for each in self.groups.optimizers}
        sizes: Counter[_Optimizer] = Counter()
        for optimizer, dialect in dialects.items():
            if dialect is not None:
                # A group that is added later must not change the choice when the job is resumed.
                sizes[dialect.kind] += sum(map(Tensor.numel, optimizer.param_groups[0]["params"]))
        self.kind: _Optimizer = sizes.most_common(1)[0][0] if sizes else "by_trainers"
        self.members: dict[object, AttachedOptimizer] = {
            optimizer: ShardOptimizer(dialect, layout)
            if dialect is not None and dialect.kind == self.kind
            else TrainerOptimizer(optimizer, layout)
            for optimizer, dialect in dialects.items()
        }
        self.settings()

    def settings(self) -> list[_native.Group]:
        return [
            self.members[optimizer].settings(number, optimizer.param_groups[number])
            for optimizer, number in self.groups.places()
        ]

    def owner_of(self, entry: Entry) -> AttachedOptimizer | None:
        return None if entry.group is None else self.members[self.groups.places()[entry.group][0]]

    def check_can_begin(self, entry: Entry) -> None:
        """The shards start the moments of a parameter that joins them at zero."""
        owner = self.owner_of(entry)
        is_on_shards = isinstance(owner, ShardOptimizer)
        if owner and is_on_shards and owner.optimizer.defaults.get("initial_accumulator_value"):
            raise Error(
                f"parameter '{entry.name}' cannot begin to train later under Adagrad's "
                "initial_accumulator_value; attach it with requires_grad=True, then freeze it"
            )

    def run_in_trainers(self) -> set[int]:
        """Returns the numbers of the groups whose updates the trainers compute."""
        owners = (self.members[optimizer] for optimizer, _ in self.groups.places())
        return {number for number, x in enumerate(owners) if isinstance(x, TrainerOptimizer)}

    def moments_of(self, entry: Entry) -> dict[str, _Part]:
        return MOMENTS[self.kind] if isinstance(self.owner_of(entry), ShardOptimizer) else {}

    def uploads(self, tensors: int) -> tuple[list[_TensorData], list[int]]:
        """Returns the state that they have before attaching, and each tensor's count of updates."""
        arrays: list[_TensorData] = []
        steps: dict[int, int] = {}
        for member in self.members.values():
            own_arrays, own_steps = member.uploads()
            arrays += own_arrays
            steps |= own_steps
        return arrays, [steps.get(index, 0) for index in range(tensors)]

    def notices(self) -> list[str]:
        on_shards = [x for x in self.members.values() if isinstance(x, ShardOptimizer)]
        return [notice for each in on_shards if (notice := each.dialect.notice())]


def spec_of(
    layout: Layout,
    optimizers: Optimizers | None,
    entries: list[Entry],
    export_files: dict[str, str] | None = None,
    offload_weights: bool = False,
    offload_optimizer: bool = False,
) -> _native.JobSpec:
    aliases = [entry.names for entry in entries]
    unexported = layout.unsaved_names | huggingface.unexported_names(layout.model, aliases)
    unexported |= {entry.name for entry in entries if entry.is_outside}
    in_trainers = optimizers.run_in_trainers() if optimizers else set()
    return _native.JobSpec(
        tensors=[entry.spec(unexported, entry.group in in_trainers) for entry in entries],
        optimizer=optimizers.kind if optimizers else None,
        group_count=len(optimizers.groups.places()) if optimizers else 0,
        export_files=export_files or {},
        offload_weights=offload_weights,
        offload_optimizer=offload_optimizer,
        has_grown=layout.has_grown,
    )
