"""TRL's trainers, against the same run without paramd."""

import functools
import json
import math

import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import tiny_trl
from launching import paramd_run
from paramd._job import job_of
from paramd.transformers import Trainer, TrainingArguments
from runs import assert_same_run, column, crash, trained, weights_of

ZERO3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}}
ZERO3 |= {"gradient_clipping": "auto", "train_batch_size": "auto"}
ON_TWO_RANKS = [
    {"kind": "SFT", "gradient_accumulation_steps": 2, "use_liger_kernel": True},
    {"kind": "Reward", "lora": True},
    {"kind": "DPO", "sync_ref_model": True, "ref_model_sync_steps": 2},
    {"kind": "DPO", "lora": True, "precompute_ref_log_probs": True},
    {"kind": "GRPO"},
    {"kind": "GRPO", "lora": True, "num_iterations": 2},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tiny_trl.save_models(tmp_path_factory.mktemp("models"))


@functools.cache
def with_paramd(kind):
    is_trainer = issubclass(kind, transformers.Trainer)
    bases = (Trainer, kind) if is_trainer else (kind, TrainingArguments)
    globals()[kind.__name__] = type(kind.__name__, bases, {})  # Checkpoints pickle the arguments.
    return globals()[kind.__name__]


@pytest.fixture
def make(start_anew, models, tmp_path):
    made = []

    def make(kind, **arguments):
        made.append(tiny_trl.build(kind, models, tmp_path / "ours", with_paramd, **arguments))
        return made[-1]

    make.plain = lambda kind, **more: tiny_trl.build(kind, models, tmp_path / "plain", **more)
    yield make
    for trainer in made:
        others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
        for job in map(job_of, filter(None, [trainer.model, *others])):
            if job is not None:
                job.close()


@pytest.fixture(scope="module")
def two_ranks(models, cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = [json.dumps(case | {"deepspeed": ZERO3}) for case in ON_TWO_RANKS]
    options = ["--nproc-per-node=2", f"--address={cluster.address}", "--job-name=trl"]
    paramd_run(folder, *options, tiny_trl.__file__, models, folder, *cases)
    return folder


def logits_of_saved(folder, models, kind):
    """Loaded by the plain libraries."""
    auto = "SequenceClassification" if kind == "Reward" else "CausalLM"
    load = getattr(transformers, f"AutoModelFor{auto}").from_pretrained
    if (folder / "adapter_config.json").exists():
        base = load(models / ("reward" if kind == "Reward" else "policy"))
        model = peft.PeftModel.from_pretrained(base, folder)
    else:
        model = load(folder)
    return model(torch.arange(2, 14).view(2, 6)).logits


@pytest.mark.parametrize("number", range(len(ON_TWO_RANKS)))
@pytest.mark.slow
def test_two_ranks_under_paramd_run_equal_one_plain_process(two_ranks, models, tmp_path, number):
    case, ours = ON_TWO_RANKS[number] | {"use_liger_kernel": False}, two_ranks / str(number)
    tiny_trl.run(models, tmp_path, **case)
    (file,) = tmp_path.glob("*.safetensors")
    close = {"rtol": 2e-4, "atol": 2e-4}
    torch.testing.assert_close(load_file(ours / file.name), load_file(file), **close)
    for key in ("loss", "grad_norm", "reward"):
        torch.testing.assert_close(column(ours, key), column(tmp_path, key), **close)
    assert min(column(ours, "grad_norm")) > 0
    actual, expected = (logits_of_saved(each, models, case["kind"]) for each in (ours, tmp_path))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_run_leaves_no_read_only_job_in_a_cluster(two_ranks, ctl):
    ours = [job["name"] for job in ctl.json("status")["jobs"] if job["name"].startswith("trl-")]
    assert len(ours) == len(ON_TWO_RANKS)
    assert not any("reading" in name for name in ours)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 8, "lora": True}),
        ("SFT", {"bf16": True, "loss_type": "dft"}),
        ("Reward", {}),
        ("DPO", {"eval_on_start": True}),
        ("DPO", {"precompute_ref_log_probs": True}),
        ("KTO", {}),
        ("GRPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("RLOO", {}),
    ],
)
def test_a_trainer_with_the_mixin_equals_the_plain_one(make, kind, arguments):
    arguments = arguments | {"eval_strategy": "steps", "eval_steps": 2}
    ours, plain = trained(make(kind, **arguments)), trained(make.plain(kind, **arguments))
    assert_same_run(ours, plain, 2e-2 if arguments.get("bf16") else 1e-4)


def test_arguments_that_would_lose_their_defaults_are_refused():
    with pytest.raises(TypeError, match="after DPOConfig, or that loses its default"):
        type("Arguments", (TrainingArguments, trl.DPOConfig), {})


def test_the_reference_and_the_reward_model_are_read_only_jobs(make, ctl, models):
    trainer = trained(make("GRPO"))
    jobs = {job["name"]: job for job in ctl.json("status")["jobs"]}
    reference, reward = job_of(trainer.ref_model), job_of(trainer.reward_funcs[0])
    assert len({trainer.job.name, reference.name, reward.name}) == 3
    assert jobs[reference.name]["step"] == jobs[reward.name]["step"] == 0
    saved = weights_of(models / "policy")
    torch.testing.assert_close({key: reference.state_dict()[key] for key in saved}, saved)


@pytest.mark.parametrize("precompute", [False, True])
def test_a_16_bit_policy_starts_level_with_its_reference(make, precompute):
    options = {"deepspeed": ZERO3, "bf16": True, "precompute_ref_log_probs": precompute}
    trainer = trained(make("DPO", pad_to_multiple_of=16, **options))
    assert trainer.model.dtype is torch.bfloat16
    assert column(trainer, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_a_reference_that_shares_layers_with_the_policy_stays_with_it(make, models, tmp_path):
    def train(kind):
        model = transformers.AutoModelForCausalLM.from_pretrained(models / "policy")
        reference = transformers.AutoModelForCausalLM.from_pretrained(models / "policy")
        reference.model.layers[0] = model.model.layers[0].requires_grad_(False)
        args = make.plain("DPO").args
        data = tiny_trl.rows("prompt", "chosen", "rejected")
        return trained(kind(model, reference, args, train_dataset=data))

    ours = train(with_paramd(trl.DPOTrainer))
    assert_same_run(ours, train(trl.DPOTrainer))
    ours.job.close()


ADAPTIVE = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.05}


def test_a_resumed_trainer_loads_its_own_state_too(make, start_anew, tmp_path):
    whole = trained(make("GRPO", save_strategy="steps", save_steps=2, **ADAPTIVE))
    start_anew("another")
    resumed = trained(make("GRPO", **ADAPTIVE), str(tmp_path / "ours" / "checkpoint-2"))
    assert resumed.entropy_coef == whole.entropy_coef > 0
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}


@pytest.mark.parametrize(
    ("kind", "arguments", "step"),
    [
        ("GRPO", ADAPTIVE, 2),
        ("GRPO", {"num_iterations": 2, "logging_steps": 4}, 3),
        ("DPO", SYNCED | {"logging_steps": 4}, 3),
    ],
)
def test_a_restarted_trainer_ends_as_the_unbroken_one(make, start_anew, kind, arguments, step):
    broken = make(kind, **arguments)
    crash(broken, "on_step_end", step)
    for model in (broken.ref_model, *getattr(broken, "reward_funcs", ())):
        job_of(model).close()
    start_anew()
    restarted = trained(make(kind, **arguments))
    assert_same_run(restarted, trained(make.plain(kind, **arguments)), 1e-3)
