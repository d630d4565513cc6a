"""Each causal language model of Transformers trains under paramd as it does without."""

import pytest
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import paramd

from .overrides import OVERRIDES, batch
from .tiny import tiny_config

STEPS = 2
MAX_ELEMENTS = 2_000_000

# A trainer reads the shards' own memory, or else fetches a copy for every use.
ROUTES = {"shm": {"transport": "shm"}, "grpc": {"transport": "grpc", "cache_bytes": 0}}

# An architecture whose plain run cannot be made to work goes here, with the reason.
NO_PLAIN_RUN = {}


@pytest.fixture(scope="module")
def cluster():
    with paramd.LocalCluster(2) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _no_entropy(monkeypatch):
    """Reformer asks the system for a new seed in each layer."""
    monkeypatch.setattr(torch, "seed", lambda: 2)


def build(architecture):
    model_class = getattr(hf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[architecture])

    def construct():
        return model_class(tiny_config(model_class.config_class, OVERRIDES.get(architecture, {})))

    with torch.device("meta"):
        sizes = {name: tensor.numel() for name, tensor in tensors(construct()).items()}
    assert sum(sizes.values()) <= MAX_ELEMENTS, f"shrink {max(sizes, key=sizes.get)}"

    torch.manual_seed(0)
    model = construct()
    # A gate that starts at zero would keep all gradients from what lies behind it.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    # Adam's usual epsilon would turn the rounding of a gradient that should be 0 into a full step.
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1)


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def loss_of(architecture, model):
    output = model(**batch(architecture, model.config))
    # Draft models take no labels.
    return output.loss if "loss" in output else -output.logits.log_softmax(-1)[..., 0].mean()


def train(architecture, model, optimizer):
    """Also evaluates after each step, since some models change themselves when the mode does."""
    torch.manual_seed(1)
    losses = []
    for _ in range(STEPS):
        loss = loss_of(architecture, model.train())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses += [loss, loss_of(architecture, model.eval())]
    return torch.stack(losses).detach()


def optimizer_state(model, optimizer, key):
    names = [name for name, _ in model.named_parameters()]
    return {names[index]: each[key] for index, each in optimizer.state_dict()["state"].items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("architecture", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_trains_like_plain(cluster, architecture, route):
    if architecture in NO_PLAIN_RUN:
        pytest.skip(NO_PLAIN_RUN[architecture])
    plain, plain_optimizer = build(architecture)
    losses = train(architecture, plain, plain_optimizer)
    moments = optimizer_state(plain, plain_optimizer, "exp_avg")
    assert losses.isfinite().all()
    assert any(moment.any() for moment in moments.values())

    model, optimizer = build(architecture)
    options = {"name": f"{architecture}-{route}", "address": cluster.address, "timeout": 60}
    with paramd.attach(model, optimizer, **options, **ROUTES[route]) as job:
        assert_close(train(architecture, model, optimizer), losses)
        assert_close(job.state_dict(), plain.state_dict())
        assert_close(tensors(model), tensors(plain))
        # These show the loss of a gradient that is too small to show in its weight.
        assert_close(
            optimizer_state(model, optimizer, "step"),
            optimizer_state(plain, plain_optimizer, "step"),
        )
        # A gradient that should be 0 is all rounding, so the limit has a floor.
        for name, moment in optimizer_state(model, optimizer, "exp_avg").items():
            error = (moment - moments[name]).norm()
            assert error <= 1e-4 * moments[name].norm() + 2e-8, name
