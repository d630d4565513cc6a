"""attach(weights=<a ZeRO checkpoint>). The reference is the DeepSpeed run that wrote it."""

import collections
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import paramd
import peer
import zero_checkpoints
from paramd._io import zero
from paramd._io.origins import origin_of
from paramd._model.groups import Groups
from paramd._model.layout import Layout
from paramd._model.optimizers import Optimizers
from support import assert_equal, in_threads
from zero_checkpoints import (
    CASES,
    CLIP,
    SAVED_AT,
    STEPS,
    batch,
    make_model,
    make_optimizer,
    make_scheduler,
)

pytestmark = pytest.mark.slow

TAG = f"global_step{SAVED_AT}"


def optimizer_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    for ranks in (2, 3):
        peer.run(zero_checkpoints.__file__, folder, ranks=ranks)
    return folder


@pytest.fixture
def own_copy(runs, tmp_path):
    """Of the three-rank checkpoint of stage 3, to damage."""
    return shutil.copytree(runs / "stage3", tmp_path / "checkpoint")


def other_model(case):
    """It shares no value with the run, but for those that the checkpoint leaves out."""
    model = make_model(seed=1)
    if case.omit_frozen:
        model.frozen.load_state_dict(make_model().frozen.state_dict())
    return model


def refused(attach, path, message, model=None, kind="adamw"):
    model = model or make_model()
    with pytest.raises(paramd.Error, match=message):
        attach(model, make_optimizer(model, kind), weights=path)


@pytest.mark.parametrize("name", CASES)
def test_every_value_arrives_exactly(attach, runs, name):
    case, truth = CASES[name], torch.load(runs / f"{name}.pt")
    model = other_model(case)
    optimizer = make_optimizer(model, case.optimizer)
    job = attach(model, optimizer, weights=runs / name, dtype=case.dtype)

    assert job.step == case.saved_at
    state, original = job.state_dict(masters=True), make_model().to(case.dtype)
    assert_equal({key: state[key] for key in truth["masters"]}, truth["masters"])
    assert_equal(state["head.weight"], state["embed.weight"])
    assert_equal(state["frozen.weight"], original.frozen.weight)
    assert_equal(state["frozen.bias"], original.frozen.bias)
    assert_equal(model.shift.to(case.dtype), original.shift)
    assert model.calls == case.saved_at

    names = {id(parameter): key for key, parameter in model.named_parameters()}
    order = [names[id(x)] for group in optimizer.param_groups for x in group["params"]]
    moments = {order[index]: own for index, own in optimizer.state_dict()["state"].items()}
    counts = {int(own.pop("step")) for own in moments.values() if "step" in own}
    assert_equal(moments, {key: own for key, own in truth["moments"].items() if own})
    if case.optimizer in ("adamw", "adagrad") and case.saved_at:
        assert counts == {case.saved_at - (case.dtype is torch.float16)}


@pytest.mark.parametrize("name", CASES)
def test_training_goes_on_along_deepspeeds_curve(attach, runs, name):
    case, truth = CASES[name], torch.load(runs / f"{name}.pt")
    model = other_model(case)
    optimizer = make_optimizer(model, case.optimizer)
    scheduler = make_scheduler(optimizer)
    if (progress := zero.progress(runs / name)).skipped_steps:
        scheduler.load_state_dict(progress.lr_scheduler)
    job = attach(
        model,
        optimizer,
        weights=runs / name,
        dtype=case.dtype,
        max_grad_norm=CLIP,
        stateful={"scheduler": scheduler},
    )
    losses, rates = [], []
    for step in range(job.step, STEPS):
        rates.append([group["lr"] for group in optimizer.param_groups])
        loss = model(batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    assert rates == truth["rates"][case.saved_at :]
    # In 16 bits, one rank rounds its gradient otherwise than several do.
    tolerance = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}[case.dtype]
    assert losses == pytest.approx(truth["losses"][case.saved_at :], rel=tolerance)


def test_two_ranks_go_on_from_three_without_resume(attach, runs):
    def rank_losses(member):
        rank, model = member
        optimizer = make_optimizer(model)
        scheduler = make_scheduler(optimizer)
        options = {"rank": rank, "world_size": 2, "stateful": {"scheduler": scheduler}}
        job = attach(model, optimizer, weights=runs / "stage3" / TAG, max_grad_norm=CLIP, **options)
        losses = []
        for step in range(job.step, STEPS):
            loss = model(batch(step).chunk(2)[rank])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            losses.append(loss.item())
        return losses

    losses = np.mean(in_threads(rank_losses, [(rank, make_model(1)) for rank in range(2)]), axis=0)
    assert losses == pytest.approx(torch.load(runs / "stage3.pt")["losses"][SAVED_AT:], rel=1e-5)


def test_progress(runs):
    progress = zero.progress(runs / "stage3-fp16")
    assert (progress.global_steps, progress.skipped_steps) == (SAVED_AT, 1)
    assert progress.lr_scheduler["last_epoch"] == SAVED_AT - 1
    assert progress.rates == torch.load(runs / "stage3-fp16.pt")["rates"][SAVED_AT]
    scaler = progress.loss_scaler
    assert (scaler["dynamic"], scaler["cur_scale"], scaler["last_overflow_iter"]) == (True, 128, 1)
    assert zero.progress(runs / "stage2").loss_scaler["dynamic"] is False
    assert "deepspeed" not in sys.modules


@pytest.mark.parametrize("name", ["stage3-lion", "stage2"])
def test_a_reader_on_meta_takes_only_the_weights(attach, runs, name):
    with torch.device("meta"):
        model = zero_checkpoints.Model()
    job = attach(model, weights=runs / name, device="cpu")
    masters, state = torch.load(runs / f"{name}.pt")["masters"], job.state_dict()
    assert job.step == 0
    assert_equal({key: state[key] for key in masters}, masters)


def test_weights_beside_the_checkpoint_never_take_its_place(attach, own_copy):
    save_model(make_model(), own_copy / "model.safetensors")
    model = make_model()
    assert attach(model, make_optimizer(model), weights=own_copy, name="beside").step == SAVED_AT
    (own_copy / "latest").write_text("global_step9")
    refused(attach, own_copy, "latest names 'global_step9'")
    (own_copy / "latest").unlink()
    refused(attach, own_copy, "cannot read .*latest.*give the global_step")


def test_what_is_frozen_may_change(attach, runs, caplog):
    model = make_model(seed=1)
    model.frozen.requires_grad_(True)
    model.up.requires_grad_(False)
    optimizer = make_optimizer(model)
    job = attach(model, optimizer, weights=runs / "stage3")
    assert "no optimizer state for 2 tensors that were frozen" in caplog.text
    assert_equal(job.state_dict()["frozen.weight"], make_model().frozen.weight)
    assert_equal(
        job.state_dict()["up.weight"], torch.load(runs / "stage3.pt")["masters"]["up.weight"]
    )
    assert len(optimizer.state_dict()["state"]) == 4


@pytest.mark.parametrize("name", ["stage3-omitted", "stage2-omitted", "stage1-omitted"])
def test_an_omitted_tensor_must_be_frozen_and_have_values(attach, runs, name):
    model = make_model()
    model.frozen.bias.requires_grad_()
    refused(attach, runs / name, "'frozen.bias'.* not frozen", model)
    model.frozen.bias = nn.Parameter(torch.empty(5, device="meta"), requires_grad=False)
    refused(attach, runs / name, "'frozen.bias'.* must have the values", model)


@pytest.mark.parametrize("name", ["stage3", "stage2", "stage1"])
def test_another_model_is_refused(attach, runs, name):
    path = runs / name
    refused(attach, path, r"'up.weight' has shape \(7, 5\).*\(9, 5\)", make_model(width=9))
    model = make_model()
    model.extra = nn.Parameter(torch.ones(2), requires_grad=False)
    refused(attach, path, "has no tensor 'extra'", model)
    model = make_model()
    del model.gain
    refused(attach, path, "has trained 'gain', which the model lacks", model)
    model = make_model()
    model.register_buffer("extra", torch.ones(2))
    refused(attach, path, "has no buffer 'extra'", model)
    model = make_model()
    model.shift = torch.ones(6)
    refused(attach, path, r"'shift' has shape \(5,\)", model)
    model = make_model()
    model.head = nn.Linear(5, 11, bias=False)
    refused(attach, path, "'embed.weight' and 'head.weight' are separate in the model", model)
    model = make_model()
    model.down.bias = model.frozen.bias
    refused(attach, path, "'frozen.bias' and 'down.bias' are tied in the model", model)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("stage3", "lion"),
        ("stage3", "adagrad"),
        ("stage2", "sgd"),
        ("stage3-lion", "adamw"),
        ("stage1-sgd", "adamw"),
    ],
)
def test_another_optimizers_state_is_refused(attach, runs, name, kind):
    refused(attach, runs / name, f"{optimizer_file(0)} has another optimizer's state", kind=kind)


@pytest.mark.parametrize("file", [*map(optimizer_file, range(3)), model_file(0), model_file(2)])
def test_a_missing_or_truncated_file_is_named(attach, own_copy, file):
    path = own_copy / TAG / file
    os.truncate(path, path.stat().st_size // 2)
    refused(attach, own_copy, f"{file} is truncated")
    path.unlink()
    refused(attach, own_copy, f"{file}( is missing|: No such file)")


def test_a_flipped_bit_is_found_and_leaves_no_job(attach, runs, own_copy):
    path = own_copy / TAG / optimizer_file(1)
    content = bytearray(path.read_bytes())
    value = torch.load(runs / "stage3.pt")["masters"]["up.weight"].flatten()[12]
    content[content.index(value.numpy().tobytes())] ^= 1
    path.write_bytes(content)
    refused(attach, own_copy, f"{path.name} is damaged: .* fails its checksum")
    assert attach(make_model()).step == 0


def test_files_of_other_runs_are_refused(attach, runs, own_copy):
    shutil.copy(runs / "stage3-omitted" / TAG / optimizer_file(1), own_copy / TAG)
    refused(attach, own_copy, f"{optimizer_file(1)} is one of 2 parts, but there are files of 3")
    mixed = shutil.copytree(runs / "stage3-fp16", own_copy / "mixed")
    shutil.copy(runs / "stage3-omitted" / TAG / optimizer_file(1), mixed / TAG)
    refused(attach, mixed, f"{optimizer_file(1)} and .* are of different steps")


@pytest.mark.parametrize(
    ("entry", "layout"),
    [
        ("offloaded_tensors", "NVMe offload"),
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
    ],
)
def test_other_layouts_are_refused(attach, own_copy, entry, layout):
    (own_copy / TAG / entry).touch()
    refused(attach, own_copy, f"{entry} belongs to a checkpoint with {layout}")


# What follows needs checkpoints that DeepSpeed cannot write here: too many ranks, or compiled ops.


def write_stage3(folder, model, ranks, keys=("exp_avg", "exp_avg_sq"), group=None, extra=None):
    """Each moment is its weight times 2 or 3, and padding is NaN."""
    parameters = dict(model.named_parameters())
    padded = [
        nn.functional.pad(x.detach().flatten(), (0, -x.numel() % ranks), value=torch.nan)
        for x in parameters.values()
    ]
    for rank in range(ranks):
        flat = torch.cat([x.view(ranks, -1)[rank] for x in padded])
        state = {"step": 7} | {key: flat * factor for factor, key in enumerate(keys, 2)}
        base = {"state": {0: state}, "param_groups": [{"params": [0], "lr": 0.1} | (group or {})]}
        saved = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        saved["optimizer_state_dict"] = base
        torch.save({"optimizer_state_dict": saved}, folder / optimizer_file(rank))
        saved = {"module": {}, "global_steps": 7, "skipped_steps": 0, "frozen_param_shapes": {}}
        saved["param_shapes"] = [{key: x.shape for key, x in parameters.items()}]
        torch.save(saved | (extra or {}), folder / model_file(rank))


def test_twelve_ranks_with_deepspeeds_own_adagrad(attach, tmp_path):
    original, model = nn.Linear(9, 7), nn.Linear(9, 7)
    write_stage3(tmp_path, original, ranks=12, keys=["exp_avg_sq"])
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=5)
    assert_equal(attach(model, optimizer, weights=tmp_path).state_dict(), original.state_dict())
    expected = {"step": torch.tensor(7.0), "sum": original.weight * 2}
    assert_equal(optimizer.state_dict()["state"][0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": {"max_coeff": 10.0}}, "has the state of LAMB"),
        ({"keys": ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]}, "another optimizer's state"),
        ({"extra": {"mp_world_size": 2}}, "tensor or pipeline parallelism"),
        ({"extra": {"param_shapes": [{"weight": (7, 9)}]}}, "has 36 elements .* not 32"),
        ({"extra": {"param_shapes": None}}, "is not laid out as ZeRO's checkpoints are"),
    ],
)
def test_what_only_resembles_a_supported_checkpoint_is_refused(attach, tmp_path, options, message):
    model = nn.Linear(9, 7)
    write_stage3(tmp_path, model, ranks=2, **options)
    with pytest.raises(paramd.Error, match=message):
        attach(model, torch.optim.AdamW(model.parameters()), weights=tmp_path)


def test_no_code_runs_and_plain_data_survives(attach, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    schedule = {"milestones": collections.Counter([3]), "rate": np.cos(0.5), "trap": Trap()}
    model = nn.Linear(9, 7)
    extra = {"lr_scheduler": schedule, "client": [Trap(), tmp_path, np.ones(3), {1}]}
    write_stage3(tmp_path, model, ranks=2, group={"lr": torch.tensor(0.25)}, extra=extra)
    progress = zero.progress(tmp_path)
    assert (progress.lr_scheduler, progress.rates) == (schedule | {"trap": None}, [0.25])
    assert attach(model, torch.optim.AdamW(model.parameters()), weights=tmp_path).step == 7
    assert not (tmp_path / "ran").exists()


def test_memory_and_reads_are_bounded(tmp_path):
    def peak_memory():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    def bytes_read():
        return psutil.Process().io_counters().read_chars

    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(96)))
    write_stage3(tmp_path, model, ranks=3)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    optimizer = torch.optim.AdamW(model.parameters())
    layout = Layout(model, Groups([optimizer]), None, torch.device("cpu"))
    Path("/proc/self/clear_refs").write_text("5")
    memory, start = peak_memory(), bytes_read()

    origin = origin_of(layout, Optimizers(layout), tmp_path)
    assert bytes_read() - start < size / 100
    assert sum(read().nbytes for read in origin.values.values()) == 3 * 96 << 20
    assert bytes_read() - start < 2.1 * size  # Once for the checksums, and once for the values.
    assert peak_memory() - memory < size / 10
