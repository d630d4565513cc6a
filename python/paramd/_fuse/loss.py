"""Fuses a language model's head with its loss.

The model's own forward runs, on a stand-in for `self` that has another head and another loss
function. So whatever else it does, such as adding a router's loss, stays Transformers' business.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from paramd import ops
from paramd._fuse.deferred import defer_logits
from paramd._fuse.head import Head, see_through
from paramd._fuse.patch import LeftAlone, is_from_transformers, patch
from paramd.ops._tensors import supports


def patch_loss(model: nn.Module, capped: bool, logits: bool) -> str:
    if not _has_usual_loss(model):
        raise LeftAlone("its loss is not Transformers' ForCausalLMLoss")
    patch(model, functools.partial(_forward, capped))
    vars(model)["_paramd_keeps_logits"] = logits
    if logits:
        return "cross_entropy"
    if see_through(model.lm_head) is None:
        return "cross_entropy, after a head that is hooked, quantized or unknown"
    return "linear_cross_entropy"


def _has_usual_loss(model: Any) -> bool:
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        return False
    if not hasattr(model, "_loss_function") and getattr(model, "loss_type", None) is None:
        return True  # It has the default loss, and reading loss_function would log a warning.
    function = model.loss_function
    return is_from_transformers(function) and function.__name__ == "ForCausalLMLoss"


def _forward(capped: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None or not _has_usual_loss(model):
        return NotImplemented
    # Evaluation is where metrics read the logits.
    may_defer = model.training and torch.is_grad_enabled() and not model._paramd_keeps_logits
    if may_defer and not (torch.compiler.is_dynamo_compiling() and _must_be_one_graph()):
        return _forward_deferring(capped, model, args, kwargs)
    return type(model).forward(_StandIn(model, None, None), *args, **kwargs)


def _must_be_one_graph() -> bool:
    """Whether the graph that is being traced has fullgraph=True."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


vars(_must_be_one_graph).update(_dynamo_marked_constant=True)  # Dynamo then calls it as it traces.


@_disable_dynamo(recursive=False)
def _forward_deferring(capped: bool, model: Any, args: Any, kwargs: Any) -> Any:
    """A graph cannot return deferred logits, so only the model's own forward is compiled."""
    softcap = model.config.final_logit_softcapping if capped else None
    stand_in = _StandIn(model, _head_of(model), softcap)
    output = type(model).forward(stand_in, *args, **kwargs)
    return output if stand_in.loss is None else _with_deferred_logits(output, stand_in)


@_disable_dynamo
def _head_of(model: Any) -> Head | None:
    return see_through(model.lm_head)


@_disable_dynamo
def _with_deferred_logits(output: Any, stand_in: Any) -> Any:
    logits = defer_logits(stand_in.operands, stand_in.softcap, stand_in.loss)
    if isinstance(output, tuple):
        return tuple(logits if each is stand_in.empty else each for each in output)
    output.logits = logits
    return output


class _StandIn:
    """Stands in for the model during one call. Given a `head`, it computes no logits."""

    def __init__(self, model: Any, head: Head | None, softcap: float | None) -> None:
        self._model = model
        self._head = head
        self.softcap = softcap
        self.operands: list[Any] = []
        self.empty: Tensor | None = None
        self.loss: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Any:
        if self._head is None or not supports(hidden):
            return self._model.lm_head(hidden)
        self.operands = self._head.operands(hidden)
        return hidden.new_empty((*hidden.shape[:-1], 0))

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if shift_labels.numel() != logits.shape[:-1].numel():
            raise ValueError(
                f"the labels have the shape {list(shift_labels.shape)}, but there are logits for "
                f"{list(logits.shape[:-1])} tokens"
            )
        labels = shift_labels.to(logits.device).reshape(logits.shape[:-1])
        options: dict[str, Any] = {"ignore_index": ignore_index, "num_items": num_items_in_batch}
        if not self.operands:
            if supports(logits):
                return ops.cross_entropy(logits, labels, **options)
            return self._model.loss_function(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, labels.contiguous()
            )

        bias, hidden, weight, *rest = self.operands
        adapters = list(zip(rest[::2], rest[1::2], strict=True))
        loss = ops.linear_cross_entropy(
            hidden, weight, labels, bias, softcap=self.softcap, adapters=adapters, **options
        )
        self.empty, self.loss = logits, loss
        return loss
