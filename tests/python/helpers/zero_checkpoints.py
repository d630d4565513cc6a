"""The runs that test_checkpoint_import.py takes over. As a script, DeepSpeed makes them.

Each leaves a checkpoint after SAVED_AT steps, and `<case>.pt`: the whole tensors at that moment,
as DeepSpeed itself reports them, and the losses and rates with which it then went on.
"""

import dataclasses
import sys
from pathlib import Path

import torch
from torch import nn

SAVED_AT, STEPS = 4, 8
CLIP = 0.5


@dataclasses.dataclass(frozen=True)
class Case:
    stage: int
    ranks: int
    dtype: torch.dtype = torch.float32
    optimizer: str = "adamw"
    omit_frozen: bool = False
    saved_at: int = SAVED_AT
    zero: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = {
    "stage3": Case(3, 3, zero={"sub_group_size": 40}),
    "stage3-bf16-offload": Case(3, 2, torch.bfloat16, zero=OFFLOAD | {"sub_group_size": 60}),
    "stage3-fp16": Case(3, 2, torch.float16),
    "stage3-omitted": Case(3, 2, omit_frozen=True),
    "stage3-adagrad": Case(3, 2, optimizer="adagrad"),
    "stage3-lion": Case(3, 2, optimizer="lion"),
    "stage3-unstepped": Case(3, 2, saved_at=0),
    "stage2": Case(2, 3, zero={"round_robin_gradients": True}),
    "stage2-bf16-aligned": Case(2, 3, torch.bfloat16, zero={"parameter_alignment": True}),
    "stage2-offload": Case(2, 2, zero=OFFLOAD),
    "stage2-omitted": Case(2, 2, omit_frozen=True),
    "stage2-momentum": Case(2, 2, optimizer="momentum"),
    "stage1": Case(1, 3),
    "stage1-omitted": Case(1, 2, omit_frozen=True),
    "stage1-sgd": Case(1, 2, optimizer="sgd"),
    "stage1-bf16": Case(1, 2, torch.bfloat16, config={"data_types": {"grad_accum_dtype": "fp32"}}),
}


class Model(nn.Module):
    """No size divides by 2 or 3 ranks, and `gain` is smaller than either."""

    def __init__(self, width=7):
        super().__init__()
        self.embed = nn.Embedding(11, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.mirror = nn.Linear(5, 5, bias=False)
        self.mirror.weight = self.frozen.weight
        self.up = nn.Linear(5, width)
        self.down = nn.Linear(width, 5)
        self.gain = nn.Parameter(torch.tensor([1.0]))
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.mirror(self.frozen(self.embed(tokens)))
        hidden = self.down(self.up(hidden + self.shift.to(hidden.dtype)).tanh()) * self.gain
        return nn.functional.cross_entropy(self.head(hidden).float(), (tokens * 3 + 1) % 11)


def make_model(seed=0, **options):
    torch.manual_seed(seed)
    return Model(**options)


def make_optimizer(model, kind="adamw"):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [x for x in trained if x.dim() > 1], "lr": 0.03, "weight_decay": 0.1},
        {"params": [x for x in trained if x.dim() == 1], "lr": 0.01, "weight_decay": 0.0},
    ]
    if kind == "lion":
        from paramd.optim import Lion

        return Lion(groups)
    if kind in ("sgd", "momentum"):
        return torch.optim.SGD(groups, momentum=0.9 if kind == "momentum" else 0)
    return {"adamw": torch.optim.AdamW, "adagrad": torch.optim.Adagrad}[kind](groups, eps=1e-4)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)


def batch(step):
    return torch.randint(11, (12,), generator=torch.Generator().manual_seed(step))


def _run(name, case, folder):
    import deepspeed
    from torch import distributed

    model = make_model()
    optimizer = make_optimizer(model, case.optimizer)
    config = {
        "train_batch_size": 12,
        "gradient_clipping": CLIP,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": case.stage, "reduce_bucket_size": 1000} | case.zero,
        "bf16": {"enabled": case.dtype is torch.bfloat16},
        "fp16": {"enabled": case.dtype is torch.float16, "initial_scale_power": 8, "hysteresis": 1},
    }
    engine, _, _, scheduler = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=make_scheduler(optimizer),
        config=config | case.config,
    )
    truth = {"losses": [], "rates": []}
    for step in range(STEPS):
        if step == case.saved_at:
            engine.save_checkpoint(folder / name, exclude_frozen_parameters=case.omit_frozen)
            truth |= _whole_tensors(engine, case)
        truth["rates"].append(scheduler.get_last_lr())
        loss = engine(batch(step).chunk(case.ranks)[distributed.get_rank()])
        overflows = case.dtype is torch.float16 and step == 1
        engine.backward(loss * 1e9 if overflows else loss)
        engine.step()
        total = loss.detach().clone()
        distributed.all_reduce(total)
        truth["losses"].append(total.item() / case.ranks)
    if distributed.get_rank() == 0:
        torch.save(truth, folder / f"{name}.pt")


def _whole_tensors(engine, case):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if case.stage < 3:  # It has linked only the first group's state to its parameters.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    keys = {
        "adamw": ["exp_avg", "exp_avg_sq"],
        "adagrad": ["sum"],
        "lion": ["exp_avg"],
        "momentum": ["momentum_buffer"],
        "sgd": [],
    }[case.optimizer if case.saved_at else "sgd"]
    trained = {name: x for name, x in engine.module.named_parameters() if x.requires_grad}
    return {
        "masters": {name: safe_get_full_fp32_param(x).clone() for name, x in trained.items()},
        "moments": {
            name: {key: safe_get_full_optimizer_state(x, key).clone() for key in keys}
            for name, x in trained.items()
        },
    }


if __name__ == "__main__":
    import deepspeed

    deepspeed.init_distributed("gloo")
    # It asks for instructions that only make float16 fast.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    for name, case in CASES.items():
        if case.ranks == torch.distributed.get_world_size():
            _run(name, case, Path(sys.argv[1]))
