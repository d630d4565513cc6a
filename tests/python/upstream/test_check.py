"""A library that lacks a name is refused with advice, and only by the part that needs the name."""

import importlib
import sys
import types

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.plugins import Precision

import paramd
import paramd.accelerate
import paramd.lightning
import paramd.transformers
from language_models import llama, with_lora
from paramd import _upstream
from paramd._upstream.patching import patch
from paramd._upstream.table import TABLE, TESTED

VERSION = transformers.__version__


def set_version(monkeypatch, version):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)


def rename_in_methods(monkeypatch, owner, name):
    """Renames an attribute of instances, as a new release of the library might."""

    def renamed(code):
        return code.replace(
            co_names=tuple(f"{x}_2" if x == name else x for x in code.co_names),
            co_consts=tuple(
                renamed(x) if isinstance(x, types.CodeType) else f"{x}_2" if x == name else x
                for x in code.co_consts
            ),
        )

    for function in vars(owner).values():
        while function is not None:
            if isinstance(function, types.FunctionType):
                monkeypatch.setattr(function, "__code__", renamed(function.__code__))
            function = getattr(function, "__wrapped__", None)


def test_attach_names_the_library_the_name_and_the_versions(attach, monkeypatch):
    model = llama()
    monkeypatch.delattr(transformers.PreTrainedModel, "_get_dtype_plan")
    with pytest.raises(paramd.Error) as refusal:
        attach(model, dtype=torch.float16)
    assert str(refusal.value) == (
        "paramd needs transformers.modeling_utils.PreTrainedModel._get_dtype_plan, which "
        f"Transformers {VERSION} does not have. Install a version that paramd is tested with: "
        f"Transformers {' or '.join(TESTED['transformers'][1])}"
    )
    attach(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    "counter",
    ["_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos"],
)
def test_a_renamed_counter_refuses_the_trainer_but_not_a_loop(attach, monkeypatch, counter):
    rename_in_methods(monkeypatch, transformers.Trainer, counter)
    with pytest.raises(paramd.Error, match=rf"Trainer\.{counter}, which Transformers {VERSION}"):
        from paramd.transformers import Trainer  # noqa: F401
    attach(llama())


def test_a_name_is_not_asked_of_versions_that_work_without_it(monkeypatch):
    rename_in_methods(monkeypatch, transformers.Trainer, "_initial_global_step")
    set_version(monkeypatch, "5.6.0")
    assert issubclass(paramd.transformers.Trainer, transformers.Trainer)


def test_an_untested_version_with_all_the_names_is_accepted(monkeypatch):
    set_version(monkeypatch, "6.0.0.dev0")
    assert issubclass(paramd.transformers.Trainer, transformers.Trainer)


def test_each_adapter_checks_its_library(monkeypatch):
    rename_in_methods(monkeypatch, Accelerator, "_schedulers")
    with pytest.raises(paramd.Error, match=r"Accelerator\._schedulers, which Accelerate"):
        importlib.reload(paramd.accelerate)
    monkeypatch.delattr(Precision, "_after_closure")
    with pytest.raises(paramd.Error, match=r"Precision\._after_closure, which Lightning"):
        importlib.reload(paramd.lightning)


def test_fuse_and_attach_check_peft(attach, monkeypatch):
    model = with_lora(llama())
    monkeypatch.delattr(peft.tuners.tuners_utils.BaseTunerLayer, "_cast_input_dtype")
    with pytest.raises(paramd.Error, match=r"_cast_input_dtype, which PEFT"):
        paramd.fuse(model)
    monkeypatch.delattr(peft.tuners.tuners_utils, "BaseTuner")
    with pytest.raises(paramd.Error, match=r"BaseTuner\._cast_adapter_dtype, which PEFT"):
        attach(model)


def test_a_patch_of_a_missing_name_is_refused(monkeypatch):
    monkeypatch.delattr(torch.serialization, "save")
    with pytest.raises(paramd.Error, match=r"torch\.serialization\.save, which torch"):
        patch("torch.serialization", save=print)
    assert not hasattr(torch.serialization, "save")


def test_a_removed_module_is_refused(monkeypatch):
    monkeypatch.setitem(TABLE, "fuse", [TABLE["fuse"][0]._replace(owner="peft.moved.layer:Linear")])
    with pytest.raises(paramd.Error, match=r"peft\.moved\.layer\.Linear\..*, which PEFT"):
        paramd.fuse(llama())


def test_checking_imports_nothing(monkeypatch):
    for module in ("trl.trainer.grpo_trainer", "transformers.models.mixtral.modeling_mixtral"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    before = set(sys.modules)
    for part in ("paramd", "Transformers models", "fuse", "TRL"):
        _upstream.check(part)
    assert set(sys.modules) == before
