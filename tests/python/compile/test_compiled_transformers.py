"""Transformers' models, attached and compiled, beside plain PyTorch."""

import pytest
import torch

import paramd
from compiling import Backend
from language_models import bert, llama, lm_loss, mixtral, t5, tokens, train, with_lora
from support import assert_close, assert_matches, sgd, trainer

ATTENTION = "scaled_dot_product_attention"


def longer(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.example])


@pytest.fixture(autouse=True)
def _checkpoints_can_be_traced():
    """Transformers' attention sets a variable, which Dynamo otherwise refuses in a checkpoint."""
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield


def checkpointed():
    model = llama(use_cache=False)
    model.activation_checkpointing_enable()
    return model


def lora():
    return with_lora(llama())


@pytest.mark.parametrize(
    ("build", "block_graphs"),
    [
        longer(llama, 1),
        longer(checkpointed, 1),
        longer(bert, 1),
        longer(mixtral, 1),
        longer(lora, 2),  # The first block's input needs no gradient.
        longer(t5, 4),  # The first block of each stack computes the positions' bias.
    ],
)
def test_a_model_is_traced_whole_and_its_blocks_share_a_graph(attach, traffic, build, block_graphs):
    reference, backend = build(), Backend()
    model, optimizer, job, _ = trainer(attach, reference)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    train(compiled, optimizer, 2)
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)
    assert backend.count(ATTENTION) == block_graphs
    loss = lm_loss(compiled, tokens(0).chunk(2)[0])
    assert loss.requires_grad and traffic.alive() == 0


@pytest.mark.parametrize(
    ("build", "fullgraph", "name"),
    [
        (llama, False, "aot_eager"),
        longer(llama, True, "aot_eager"),
        longer(lora, False, "aot_eager"),
        longer(checkpointed, False, "inductor"),
    ],
)
def test_fused_ops_are_in_the_graphs(attach, traffic, build, fullgraph, name):
    reference, backend = build(), Backend(name)
    model, optimizer, job, _ = trainer(attach, reference)
    paramd.fuse(model)
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    train(compiled, optimizer, 2)
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)
    assert backend.count("paramd.glu.") == backend.count(ATTENTION) == (2 if build is lora else 1)
    assert (
        backend.count("paramd.cross_entropy." if fullgraph else "paramd.linear_cross_entropy.") == 1
    )

    ids = tokens(0).chunk(2)[0]
    output = compiled(input_ids=ids, labels=ids)
    assert traffic.alive() == 0
    assert_close(output.logits + 0, reference(ids).logits)
