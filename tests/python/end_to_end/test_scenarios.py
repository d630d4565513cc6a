"""Failures that users of ZeRO-3 report, on two trainers and two shards.

Other files test each feature in depth, mostly on one trainer. These are the cases in which the
second trainer could spoil it.
"""

import copy
import logging
import math
import threading

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import language_models as lm
import paramd
from adapted_models import lora
from support import (
    Trainer,
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    batch_norm_net,
    in_threads,
    loss_of,
    mlp,
    sgd,
    train,
    train_together,
    trainers,
)


def built_apart(attach, build, make_optimizer=sgd, **options):
    """Two trainers, each with the model that `build` makes from a seed of its own."""
    team = []
    for rank in range(2):
        torch.manual_seed(rank)
        model = build()
        optimizer = make_optimizer(model)
        job = attach(model, optimizer, rank=rank, world_size=2, **options)
        team.append(Trainer(model, optimizer, job, rank))
    return team


def test_each_trainer_fetches_the_model_once_a_decode_and_sees_the_step(attach):
    reference = lm.llama()
    team = trainers(attach, reference, transport="grpc")
    model_bytes = sum(parameter.nbytes for parameter in reference.parameters())
    for _ in range(2):
        expected = lm.generate(reference, 64)
        for model, _, job, _ in team:
            before = job.traffic["gathered_bytes"]
            assert_equal(lm.generate(model, 64), expected)
            torch.testing.assert_close(lm.logits(model), lm.logits(reference))
            assert job.traffic["gathered_bytes"] - before == model_bytes
        lm.train_all(team, reference, steps=1)


@pytest.mark.parametrize("tied", [False, True])
def test_fused_loss_with_smoothing_and_a_bias_reads_the_head_outside_its_module(attach, tied):
    def labels_of(ids):
        return ids.index_fill(1, torch.tensor([0, 3]), -100)

    def fused(model, ids, smoothing=0.2):
        hidden, head = model.model(ids).last_hidden_state, model.lm_head
        return paramd.ops.linear_cross_entropy(
            hidden,
            head.weight,
            labels_of(ids),
            head.bias,
            label_smoothing=smoothing,
            chunk_tokens=3,
        )

    def plain(model, ids):
        scores = model(ids).logits.flatten(0, 1)
        return F.cross_entropy(scores, labels_of(ids).flatten(), label_smoothing=0.2)

    reference = lm.llama(tied)
    reference.lm_head.bias = nn.Parameter(torch.randn(101))
    team = trainers(attach, reference)
    in_threads(lambda each: lm.train(*each[:2], 2, each.rank, 2, loss=fused), team)
    lm.train(reference, sgd(reference), 2, loss=plain)
    assert_matches(team[0].job, reference)
    with torch.no_grad():
        expected = plain(reference, lm.tokens(9))
        assert_close(fused(team[1].model, lm.tokens(9)), expected)
        assert abs(fused(team[1].model, lm.tokens(9), smoothing=0) - expected) > 1e-3


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}]
)
def test_fused_loss_trains_a_wrapped_head_and_leaves_the_original(attach, options):
    base = lm.llama(tied=False)
    original = base.lm_head.weight.detach().clone()
    reference = peft.get_peft_model(base, lora(**{"target_modules": ["q_proj"]} | options))
    team = trainers(attach, reference)
    for each in team:
        assert not paramd.fuse(each.model).left_alone
    lm.train_all(team, reference)
    assert_matches(team[0].job, reference)
    with team[1].model.disable_adapter():
        assert_equal(team[1].model.lm_head.weight.clone(), original)


def test_reentrant_checkpointing_with_the_input_hook_trains_adapters_and_head(attach):
    reference = lm.with_lora(lm.llama(tied=False), modules_to_save=["lm_head"])
    team = trainers(attach, reference)
    for each in team:
        each.model.activation_checkpointing_enable({"use_reentrant": True})
        each.model.enable_input_require_grads()
    lm.train_all(team, reference)
    assert_matches(team[0].job, reference)


def test_counts_and_decay_groups_are_the_same_after_attaching(attach):
    def census(model):
        decayed = [name for name, each in model.named_parameters() if each.dim() >= 2]
        shapes = {name: each.shape for name, each in model.state_dict().items()}
        return model.num_parameters(), model.get_nb_trainable_parameters(), decayed, shapes

    reference = lm.with_lora(lm.llama())
    for each in trainers(attach, reference):
        assert census(each.model) == census(reference)


def test_rows_that_each_trainer_added_are_the_same_for_both(attach, tmp_path):
    def resized():
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(104, mean_resizing=False)
        return model

    def on_new_ids(model, ids):
        return lm.lm_loss(model, ids % 3 + 101)

    base = lm.llama()
    base.save_pretrained(tmp_path / "base")
    team = built_apart(attach, resized)
    reference = copy.deepcopy(team[0].model)
    assert_equal(team[1].model.lm_head.weight.clone(), reference.lm_head.weight)
    assert_equal(reference.lm_head.weight[:101], base.lm_head.weight)
    lm.train_all(team, reference, loss=on_new_ids)
    team[1].job.export(tmp_path / "export")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.lm_head.weight.shape == (104, 32)
    assert_close(loaded.state_dict(), reference.state_dict())


def test_model_built_from_a_config_is_initialised_and_the_same_for_both(attach):
    first, second = built_apart(attach, lambda: lm.llama(pad_token_id=0))
    assert_equal(first.model.state_dict(), second.model.state_dict())
    for name, weight in second.model.named_parameters():
        if weight.dim() == 2:
            assert weight.std().item() == pytest.approx(0.02, rel=0.15), name
    assert not second.model.model.embed_tokens.weight[0].any()


def test_packed_experts_load_for_both_and_a_missing_key_is_named(attach, job_name, tmp_path):
    def experts():
        return nn.ParameterDict({"packed": torch.randn(3, 5, 7), "gate": torch.randn(3)})

    reference, file, x = experts(), tmp_path / "experts.safetensors", torch.randn(2, 5)
    safetensors.torch.save_file(reference.state_dict(), file)
    for each in built_apart(attach, experts, weights=file):
        assert_equal(x @ each.model["packed"][each.rank], x @ reference["packed"][each.rank])
    safetensors.torch.save_file({"gate": reference["gate"].detach()}, file)
    with pytest.raises(paramd.Error, match="no tensor 'packed'"):
        attach(experts(), name=f"{job_name}-damaged", weights=file)


def test_clipping_counts_gradients_of_both_trainers_on_both_shards(attach):
    model = nn.ParameterDict({"w": torch.zeros(1 << 20)})
    team = trainers(attach, model, lambda model: sgd(model, lr=1), max_grad_norm=1)

    def run(each):
        (6 * each.model["w"][0] if each.rank == 0 else 8 * each.model["w"][-1]).backward()
        each.optimizer.step()
        return each.job.last.grad_norm

    assert in_threads(run, team) == pytest.approx([5, 5])
    assert_close(team[0].job.state_dict()["w"][[0, -1]], torch.tensor([-0.6, -0.8]))


def test_skips_that_one_trainer_causes_show_on_both(attach, caplog):
    def run(each):
        skipped = []
        for step in range(5):
            factor = math.nan if each.rank == 1 else 1
            (loss_of(each.model, batch(step, each.rank, 2)) * factor).backward()
            each.optimizer.step()
            each.optimizer.zero_grad()
            skipped.append(each.job.last.skipped)
        return skipped

    reference = mlp()
    team = trainers(attach, reference)
    with caplog.at_level(logging.WARNING, "paramd"):
        assert in_threads(run, team) == [[True] * 5] * 2
    assert sum("skipped step" in message for message in caplog.messages) == 2 * 5
    assert_matches(team[0].job, reference)


def test_float16_overflow_on_one_trainer_lowers_both_scales_across_a_resume(attach):
    def run(rank, factors):
        """Rank 1's gradient is `factor` times rank 0's."""
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15)
        model = nn.ParameterDict({"w": torch.ones(1)})
        optimizer = sgd(model)
        options = {"dtype": torch.float16, "stateful": {"scaler": scaler}, "resume": True}
        with attach(model, optimizer, rank=rank, world_size=2, **options) as job:
            for factor in factors:
                scaler.scale(model["w"].float().sum() * (factor if rank else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            return job.last.skipped, scaler.get_scale(), job.state_dict(masters=True)["w"].item()

    def stops(rank):
        with pytest.raises(paramd.Error, match="50 steps in a row"):
            run(rank, [math.inf] * 50)

    assert in_threads(lambda rank: run(rank, [4, 4]), [0, 1]) == [(True, 2**13, 1)] * 2
    assert in_threads(lambda rank: run(rank, [4]), [0, 1]) == [(False, 2**13, 0.75)] * 2
    in_threads(stops, [0, 1])


def test_batch_norm_in_half_precision_is_saved_as_rank_0_has_it(attach, tmp_path):
    team = trainers(attach, batch_norm_net(), dtype=torch.bfloat16)
    train_together(team, 2)
    expected = {name: each.clone() for name, each in team[0].model.named_buffers()}
    team[1].job.snapshot("saved")
    train_together(team, range(2, 3))
    team[1].job.restore("saved")
    team[1].job.export(tmp_path)
    exported = lm.saved_tensors(tmp_path)
    assert_equal({name: exported[name] for name in expected}, expected)
    assert [each.dtype for each in expected.values()] == [torch.float32] * 2 + [torch.int64]
    assert_equal(*(each.model.eval()(batch(9)[:, :8].bfloat16()) for each in team))


def test_rotary_tables_stay_float32_in_the_trainer_that_joins(attach, tmp_path):
    model = lm.llama(max_position_embeddings=1024)
    model.save_pretrained(tmp_path)
    reference = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    joined = trainers(attach, model, dtype=torch.bfloat16)[1].model
    assert_equal(dict(joined.named_buffers()), dict(reference.named_buffers()))
    ids = torch.randint(101, (1, 1024))
    with torch.no_grad():
        assert_equal(joined(ids).logits, reference(ids).logits)


@pytest.mark.parametrize("made_by", ["loading", "deepcopy"])
def test_policy_critic_and_frozen_reference_with_the_same_names(attach, job_name, made_by):
    plain = [mlp(), mlp()]
    start = copy.deepcopy(plain[0])
    policies = trainers(attach, plain[0])
    critics = trainers(attach, plain[1], adamw, name=f"{job_name}-critic")

    def run(rank):
        frozen = copy.deepcopy(policies[rank].model) if made_by == "deepcopy" else mlp()
        if made_by == "loading":
            frozen.load_state_dict(policies[rank].model.state_dict())
        attach(frozen, name=f"{job_name}-frozen", rank=rank, world_size=2)
        for step in range(3):
            for team in (policies, critics):
                train(*team[rank][:2], range(step, step + 1), rank, 2)
            assert_equal(loss_of(frozen, batch(9)), loss_of(start, batch(9)))

    in_threads(run, [0, 1])
    for team, reference, make in ((policies, plain[0], sgd), (critics, plain[1], adamw)):
        train(reference, make(reference), 3)
        assert_matches(team[0].job, reference)


def test_both_trainers_keep_an_average_and_overwrite_a_weight(attach):
    def run(model, optimizer, job=None, rank=0):
        average = copy.deepcopy(model)
        for step in range(4):
            if step == 2:
                if job:
                    both_have_averaged.wait(60)
                model.load_state_dict({"0.bias": torch.ones(16)}, strict=False)
                optimizer.param_groups[0]["lr"] = 0
            train(model, optimizer, range(step, step + 1), rank, 2 if job else 1)
            for mean, live in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(live.data, 0.1)
        return average.state_dict()

    both_have_averaged = threading.Barrier(2)
    reference = mlp()
    team = trainers(attach, reference)
    averages = in_threads(lambda each: run(*each), team)
    assert_close(averages, [run(reference, sgd(reference))] * 2)
    assert_equal(team[1].job.state_dict()["0.bias"], torch.ones(16))
