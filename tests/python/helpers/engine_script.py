"""A script for deepspeed.initialize, which knows nothing of paramd.

`engine_script.py FOLDER RUN...` saves what each run has seen in FOLDER/RUN.pt. A run is a key of
CONFIGS. With $RESUME_FROM it goes on from the checkpoint that the same run has left there.
"""

import os
import signal
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

MICRO_STEPS, SAVED_AFTER = 12, 6
BATCH = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.2}
ADAM = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-3, "torch_adam": True}
CONFIGS = {
    "configured": {
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
        "optimizer": {"type": "AdamW", "params": ADAM},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 5}},
    },
    "own": {"zero_optimization": {"stage": 2}},
    "stage-0": {},
    "direct": {"zero_optimization": {"stage": 2}},
    "fp16": {
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
        "fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 19, "hysteresis": 1},
    },
}


def network(seed):
    torch.manual_seed(seed)
    dropout = nn.Dropout(float(os.environ.get("DROPOUT", 0)))
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), dropout, nn.Linear(16, 4))


def run(name, folder):
    config, model = BATCH | CONFIGS[name], network(0)
    own = {}
    if "optimizer" not in config:
        own["optimizer"] = lambda parameters: torch.optim.AdamW(parameters, 0.02, eps=1e-3)
        own["lr_scheduler"] = lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.8)
    data = torch.utils.data.TensorDataset(torch.randn(4 * MICRO_STEPS, 8))
    engine, optimizer, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=data, config=config, **own
    )
    for_inference = {key: config[key] for key in config.keys() & {*BATCH, "fp16"}}
    teacher, *_ = deepspeed.initialize(model=network(1), config=for_inference)
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    batches = list(loader)
    _, state = engine.load_checkpoint(Path(os.environ.get("RESUME_FROM", folder), name))
    seen = {}
    for index in range(state["next"] if state else 0, MICRO_STEPS):
        [rows] = batches[index]
        with torch.no_grad():
            target = teacher.module(rows.to(teacher.module[0].weight.dtype)).float()
        loss = (engine(rows).float() - target).square().mean() * 3
        loss.backward() if name == "direct" else engine.backward(loss)
        is_boundary, rate = engine.is_gradient_accumulation_boundary(), engine.get_lr()[0]
        seen[index] = {"loss": loss.item(), "is_boundary": is_boundary, "rate": rate}
        if is_boundary and name == "configured":
            seen[index]["gradient"] = safe_get_full_grad(model[0].bias)
        _die_once(folder, index)
        engine.step()
        engine.zero_grad()
        seen[index]["steps"] = engine.global_steps, engine.skipped_steps, engine.global_samples
        if engine.was_step_applied():
            seen[index]["norm"] = float(engine.get_global_grad_norm())
        if name == "fp16":
            seen[index]["scale"] = float(optimizer.loss_scale)
        if index + 1 == SAVED_AFTER and "NEVER_SAVES" not in os.environ:
            engine.save_checkpoint(folder / name, client_state={"next": index + 1})

    with deepspeed.zero.GatheredParameters(model[3].bias, modifier_rank=0):
        if deepspeed.comm.get_rank() == 0 or engine.zero_optimization_stage() < 3:
            model[3].bias.data.fill_(0.5)
    if engine.zero_optimization_stage() < 3 and deepspeed.comm.get_rank() == 0:
        with deepspeed.zero.GatheredParameters(model[3].bias, modifier_rank=0):
            assert model[3].bias.sum() == 2
    with torch.no_grad():
        engine.eval()
        outputs = engine(torch.ones(8)).float()
    deepspeed.comm.all_reduce(outputs)
    engine.save_16bit_model(folder / name)
    end = {"outputs": outputs, "batch": engine.train_batch_size()}
    if name == "configured":
        end["master"] = safe_get_full_fp32_param(model[0].weight)
    if deepspeed.comm.get_rank() == 0:
        end["weights"] = dict(torch.load(folder / name / "pytorch_model.bin"))
        if name != "stage-0" and state is None:
            end["saved"] = dict(get_fp32_state_dict_from_zero_checkpoint(folder / name))
        torch.save({"seen": seen, "end": end}, folder / f"{name}.pt")


def _die_once(folder, index):
    is_due = str(index) == os.environ.get("KILL_AT") and deepspeed.comm.get_rank() == 1
    if is_due and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # It is only slow here.
    deepspeed.init_distributed(deepspeed.get_accelerator().communication_backend_name())
    for each in sys.argv[2:]:
        run(each, Path(sys.argv[1]))
    deepspeed.comm.barrier()
    deepspeed.comm.destroy_process_group()
