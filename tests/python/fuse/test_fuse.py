"""A fused model computes what its unfused copy does, on $PARAMD_TEST_DEVICE."""

import copy
import inspect
import math
import pickle
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import paramd
from float64 import BF16, DEVICE, F16, relative_error
from fused_models import (
    SIZES,
    assert_same,
    each_family,
    fused_copy,
    fused_ops,
    inputs,
    loss_and_gradients,
    tiny,
    with_random_norms,
)
from hub import download
from support import adamw, in_threads, sgd, trainers


@each_family
def test_loss_and_gradients_match_and_only_that_model_changes(family):
    plain = tiny(family)
    fused = copy.deepcopy(plain)
    fusion = paramd.fuse(fused)
    assert_same(fused, plain)

    norms = {"qwen3": 9, "gemma2": 9, "gemma3_text": 13}.get(family, 5)
    layers = {} if family == "gpt2" else {"Norm": norms, "Rope": 2, "Glu": 2}
    assert fused_ops(fused(**inputs()).loss) == {"LinearLoss": 1, **layers}
    assert len(fusion.fused) == 1 + sum(layers.values())
    assert bool(fusion.left_alone) == (family == "gpt2")
    assert not fused_ops(plain(**inputs()).loss)
    assert fused.state_dict().keys() == plain.state_dict().keys()


def test_gemma3_with_a_vision_tower():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 4,
    }
    config = hf.Gemma3Config(text_config=SIZES, vision_config=vision, mm_tokens_per_image=4)
    plain = with_random_norms(hf.Gemma3ForConditionalGeneration(config))
    fused = copy.deepcopy(plain)
    assert "model.language_model.layers.0.mlp" in paramd.fuse(fused).fused
    assert_same(fused, plain, token_type_ids=torch.zeros_like(inputs()["labels"]))


@each_family
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, False), (BF16, True), (F16, True)], ids=str)
def test_16_bits_are_as_close_to_float32_as_unfused(family, dtype, autocast):
    exact = tiny(family, num_experts_per_tok=4)  # So that rounding cannot change the routing.
    plain = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).to(dtype)

    def gradient(model, enabled):
        with torch.autocast(DEVICE.type, dtype, enabled=enabled):
            loss = model(**inputs()).loss
        gradients = torch.autograd.grad(64 * loss, list(model.parameters()))
        return torch.cat([each.flatten() for each in gradients])

    truth = gradient(exact, False).double()
    ours, theirs = (gradient(model, autocast) for model in (fused_copy(plain), plain))
    assert relative_error(ours, truth) < 1.5 * relative_error(theirs, truth)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_losss_arguments_are_honoured(family):
    plain = tiny(family)
    fused, labels = fused_copy(plain), inputs()["labels"]
    assert_same(fused, plain, num_items_in_batch=torch.tensor(70))
    assert_same(fused, plain, shift_labels=labels.flip(1))
    assert_same(fused, plain, labels=labels.clamp(min=5), ignore_index=5)
    assert_same(fused, plain, labels=labels[:, -4:], logits_to_keep=4)
    assert_same(fused, plain, lambda output: output[0] + output[1].mean(), return_dict=False)


def test_with_every_label_ignored_all_is_zero():
    found = loss_and_gradients(fused_copy(tiny()), labels=torch.full_like(inputs()["labels"], -100))
    assert not any(each.count_nonzero() for each in found.values())


def test_trainer_trains_and_computes_metrics():
    rows = [{name: each[0].cpu() for name, each in inputs(step).items()} for step in range(8)]

    def history(model):
        with tempfile.TemporaryDirectory() as folder:
            arguments = hf.TrainingArguments(
                folder,
                max_steps=2,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                learning_rate=0.1,
                optim="sgd",
                save_strategy="no",
                use_cpu=DEVICE.type == "cpu",
            )
            metric = lambda found: {"mean": found.predictions.mean()}  # noqa: E731
            trainer = hf.Trainer(model, arguments, train_dataset=rows, compute_metrics=metric)
            loss, metrics = trainer.train().training_loss, trainer.evaluate(rows)
        return loss, metrics["eval_loss"], metrics["eval_mean"]

    plain = tiny()
    assert history(fused_copy(plain)) == pytest.approx(history(plain), rel=1e-4)


ADAPTERS = {
    "frozen head": {},
    "saved head": {"modules_to_save": ["lm_head", "norm"]},
    "adapter on the head": {"target_modules": ["up_proj", "lm_head"], "lora_dropout": 0.2},
    "DoRA on the head": {"target_modules": ["lm_head"], "use_dora": True},
}


def with_adapter(model, kind):
    torch.manual_seed(2)
    options = {"target_modules": ["q_proj", "gate_proj"]} | ADAPTERS[kind]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data *= 1.5  # So that using the original would show.
    return model.train()


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("fuse_first", [False, True])
def test_peft(kind, fuse_first):
    base = tiny("gemma2", tie_word_embeddings=False)
    fused = with_adapter(fused_copy(base), kind) if fuse_first else None
    plain = with_adapter(base, kind)
    fused = fused or fused_copy(plain)
    assert_same(fused, plain)
    assert_same(fused, plain, lambda output: output.logits.pow(2).mean())
    assert ("Losses" if "DoRA" in kind else "LinearLoss") in fused_ops(fused(**inputs()).loss)
    with fused.disable_adapter(), plain.disable_adapter():
        torch.testing.assert_close(fused(**inputs()).loss, plain(**inputs()).loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    plain = tiny("qwen3")
    fused = fused_copy(plain)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(fused, plain)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_generation(family):
    plain = tiny(family).eval()
    found, expected = (
        each.generate(inputs()["input_ids"], max_new_tokens=5, do_sample=False)
        for each in (fused_copy(plain), plain)
    )
    assert torch.equal(found, expected)


def test_copies_are_fused_and_use_their_own_weights():
    plain = tiny()
    fused = fused_copy(plain)
    paramd.fuse(fused)
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    for parameter in fused.parameters():
        parameter.data.zero_()
    for each in copies:
        assert_same(each, plain)
        assert len(fused_ops(each(**inputs()).loss)) == 4


def test_what_the_kernels_cannot_take_runs_as_before():
    plain = tiny().double()
    fused = fused_copy(plain)
    assert_same(fused, plain)
    assert not fused_ops(fused(**inputs()).loss)


@pytest.mark.slow
def test_a_compiled_model_is_one_graph():
    plain = tiny(num_hidden_layers=1)
    compiled = torch.compile(fused_copy(plain), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**inputs()).loss, plain(**inputs()).loss)


def test_what_it_cannot_do_exactly_is_left_alone_by_name():
    plain = tiny(hidden_act="gelu")
    norm = plain.model.norm
    norm.__class__ = type("LlamaRMSNorm", (type(norm),), {"forward": lambda self, x: x})
    plain.loss_function = lambda logits, **_: logits.pow(2).mean()
    fused = copy.deepcopy(plain)
    for model in (fused, plain):
        model.model.layers[0].input_layernorm.forward = torch.tanh
    with pytest.warns(UserWarning, match="did not fuse the loss"):
        fusion = paramd.fuse(fused)
    assert_same(fused, plain)
    assert set(fusion.left_alone) == {
        "",
        "model.norm",
        "model.layers.0.input_layernorm",
        "model.layers.0.mlp",
        "model.layers.1.mlp",
    }
    assert "model.layers.0.mlp and 1 more: left alone, since its activation, GELUA" in str(fusion)
    assert "model.layers.0.self_attn and 1 more: fused with rope" in str(fusion)


def test_another_librarys_patches_are_left_alone(monkeypatch):
    llama = hf.models.llama.modeling_llama
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: x)
    reasons = paramd.fuse(tiny()).left_alone
    assert "not the rotation" in reasons["model.layers.0.self_attn"]
    assert "replaced its class's forward" in reasons["model.layers.0.mlp"]


def test_hooks_and_losses_added_later_still_count():
    plain = tiny()
    fused = fused_copy(plain)
    for model in (fused, plain):
        for module in (model.lm_head, model.model.layers[0].mlp.act_fn):
            module.register_forward_hook(lambda module, args, output: 2 * output)
    assert_same(fused, plain)
    for model in (fused, plain):
        model.loss_function = lambda logits, **_: logits.pow(2).mean()
    assert_same(fused, plain)


def test_an_unknown_model_gets_a_warning():
    with pytest.warns(UserWarning, match="does not know transformers.models.olmo2"):
        assert not paramd.fuse(tiny("olmo2")).fused


def train(model, optimizer, batches):
    losses = []
    for batch in batches:
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("kind", ["tied", "autocast", "saved head", "adapter on the head"])
@pytest.mark.parametrize("fuse_first", [False, True])
def test_with_weights_on_the_shards(attach, kind, fuse_first):
    local = tiny("gemma2", tie_word_embeddings=kind not in ADAPTERS)
    local = with_adapter(local, kind) if kind in ADAPTERS else local
    model = fused_copy(local) if fuse_first else copy.deepcopy(local)
    optimizer = adamw(model, eps=1e-2)
    job = attach(model, optimizer)
    if not fuse_first:
        paramd.fuse(model)
    if kind == "autocast":
        paramd.fuse(local)  # Unfused, it rounds elsewhere.

    losses = []
    for each, its_optimizer in ((model, optimizer), (local, adamw(local, eps=1e-2))):
        torch.manual_seed(3)
        with torch.autocast(DEVICE.type, BF16, enabled=kind == "autocast", cache_enabled=False):
            losses.append(
                train(each, its_optimizer, map(inputs, range(1 if kind == "autocast" else 3)))
            )
    torch.testing.assert_close(*losses)
    expected = {name: each.cpu() for name, each in local.state_dict().items()}
    torch.testing.assert_close(dict(job.state_dict()), expected, rtol=1e-4, atol=1e-5)
    assert "LinearLoss" in fused_ops(model(**inputs()).loss)
    torch.testing.assert_close(
        model.eval()(**inputs()).logits, local.eval()(**inputs()).logits, rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("ignoring", [[1], [0, 1]])
def test_trainers_whose_labels_are_all_ignored_add_nothing(attach, ignoring):
    plain = tiny()
    team = trainers(attach, fused_copy(plain))

    def step(trainer):
        batch = inputs()
        if trainer.rank in ignoring:
            batch["labels"].fill_(-100)
        train(trainer.model, trainer.optimizer, [batch])

    in_threads(step, team)
    train(plain, sgd(plain, lr=0.1 * (2 - len(ignoring)) / 2), [inputs()])
    assert not team[0].job.last.skipped
    expected = {name: each.cpu() for name, each in plain.state_dict().items()}
    torch.testing.assert_close(dict(team[0].job.state_dict()), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_loss_can_read_the_heads_weight_from_the_shards(attach, tied):
    plain = tiny(tie_word_embeddings=tied)
    plain.lm_head.bias = nn.Parameter(torch.randn(101, device=DEVICE))
    model, (tokens, labels, _) = copy.deepcopy(plain), inputs().values()
    optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in (model, plain)]
    job = attach(model, optimizers[0])

    def losses():
        hidden = model.model(tokens).last_hidden_state
        return [
            paramd.ops.linear_cross_entropy(
                hidden, model.lm_head.weight, labels, model.lm_head.bias
            ),
            F.cross_entropy(plain(tokens).logits.flatten(0, 1), labels.flatten()),
        ]

    for loss, optimizer in zip(losses(), optimizers, strict=True):
        loss.backward()
        optimizer.step()
    expected = {name: each.cpu() for name, each in plain.state_dict().items()}
    torch.testing.assert_close(dict(job.state_dict()), expected)
    with torch.no_grad():
        torch.testing.assert_close(*losses())


@pytest.mark.slow
@pytest.mark.example
def test_pretrained_distilgpt2_follows_the_unfused_curve(attach):
    folder = download("distilbert/distilgpt2")
    plain = hf.AutoModelForCausalLM.from_pretrained(
        folder, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    plain = plain.to(DEVICE).train()
    text = Path(inspect.getfile(inspect)).read_text()[:20_000]
    tokens = hf.AutoTokenizer.from_pretrained(folder)(
        text, return_tensors="pt", verbose=False
    ).input_ids
    batches = [
        {"input_ids": rows, "labels": rows} for rows in tokens[0, :720].view(30, 2, 12).to(DEVICE)
    ]
    model = fused_copy(plain)
    optimizer = adamw(model, lr=1e-4)
    attach(model, optimizer)
    found = train(model, optimizer, batches)
    expected = train(plain, adamw(plain, lr=1e-4, fused=True), batches)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    assert model(**batches[0]).loss < expected[0] - math.log(1.5)
