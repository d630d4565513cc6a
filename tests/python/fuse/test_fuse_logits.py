"""The logits that a fused loss leaves out: plain PyTorch's if read, or an error."""

import pytest
import torch

import paramd
from float64 import BF16, DEVICE
from fused_models import assert_same, fused_copy, inputs, tiny


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda output: output.loss + output.logits.pow(2).mean(),
        lambda output: output["logits"][:, :-1].logsumexp(-1).mean(),
        lambda output: paramd.ops.cross_entropy(output.logits, inputs()["labels"]),
    ],
)
def test_a_custom_loss_can_read_the_logits(family, loss_of):
    plain = tiny(family)
    assert_same(fused_copy(plain), plain, loss_of)


def test_logits_are_there_when_asked_for_or_the_error_names_the_switch():
    plain = tiny()
    expected = plain(**inputs()).logits
    read, unread, always = (
        fused_copy(plain, logits=each)(**inputs()) for each in (False, False, True)
    )
    assert unread.logits.shape == expected.shape
    torch.testing.assert_close(read.logits.detach(), expected)
    for output in (read, unread, always):
        output.loss.backward()
    for output in (read, always):
        torch.testing.assert_close(output.logits.detach(), expected)
    with pytest.raises(paramd.Error, match=r"fuse\(model, logits=True\)"):
        unread.logits.argmax(-1)

    evaluated = fused_copy(plain).eval()(**inputs())
    assert type(evaluated.logits) is torch.Tensor
    torch.testing.assert_close(evaluated.logits, expected)


def test_logits_are_not_computed_from_changed_weights():
    model = fused_copy(tiny())
    output = model(**inputs())
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    with pytest.raises(paramd.Error, match="logits=True"):
        output.logits.sum()


def test_accelerates_widening_does_not_read_the_logits():
    from accelerate.utils import convert_to_fp32

    model = fused_copy(tiny())
    with torch.autocast(DEVICE.type, BF16):
        output = model(**inputs())
        expected = model(inputs()["input_ids"], inputs()["attention_mask"]).logits
    assert convert_to_fp32(output).logits is output.logits
    assert torch.equal(output.logits.detach(), expected.float())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_metric_may_read_the_logits_before_a_loss_does(mode):
    def loss_of(output):
        with mode():
            best = output.logits[:, :-1].cpu().numpy().max()
        assert output.logits.is_shared() == output.logits.is_cuda  # As for any fresh tensor.
        return output.logits[:, 1:].pow(2).mean() * float(best)

    plain = tiny()
    assert_same(fused_copy(plain), plain, loss_of)


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.register_hook(lambda gradient: gradient / 2),
        lambda logits: logits.retain_grad(),
        lambda logits: logits.transpose_(1, 2),
        lambda logits: setattr(logits, "data", 2 * logits.data),
    ],
)
def test_what_would_have_no_effect_is_refused(use):
    use(fused_copy(tiny(), logits=True)(**inputs()).logits)
    with pytest.raises(paramd.Error, match="logits=True"):
        use(fused_copy(tiny())(**inputs()).logits)


def test_logits_are_not_computed_after_a_step_that_leaves_versions_alone():
    model = fused_copy(tiny())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(**inputs(1)).loss.backward()
    output = model(**inputs())
    optimizer.step()
    with pytest.raises(paramd.Error, match="logits=True"):
        output.logits.sum()


def test_a_clone_outlives_the_backward_pass():
    plain = tiny()
    output = fused_copy(plain)(**inputs())
    kept = output.logits.clone()
    output.loss.backward()
    torch.testing.assert_close(kept, plain(**inputs()).logits)
