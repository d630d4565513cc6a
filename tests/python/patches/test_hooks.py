"""The workers' import hooks, and what becomes of DeepSpeed's names under them."""

import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

import peer
from paramd._patches import bootstrap
from paramd._patches.bootstrap.sitecustomize import AFTER_IMPORT
from support import DEADLINE


@pytest.fixture
def worker(tmp_path):
    """Runs a script with a worker's PYTHONPATH, beside those files, and gives the printed lines."""

    def run(script, files=None, environment=None):
        for name, text in {"script.py": script, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        with mock.patch.dict(os.environ, environment or {}):
            variables = os.environ | {"PYTHONPATH": bootstrap.python_path()}
        result = subprocess.run(
            [sys.executable, "-u", "script.py"],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=DEADLINE * 2,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


def path_of(module):
    return f"{module.replace('.', '/')}.py"


def hook_of(module):
    return AFTER_IMPORT[module].split(":")[0]


def hooked(module, body="print('hook')"):
    """A module, and a hook that reads it when it is itself imported, as real ones do."""
    function = AFTER_IMPORT[module].split(":")[1]
    return {
        path_of(module): f"print('{module}'); whole = True",
        path_of(hook_of(module)): f"from {module} import whole\ndef {function}(): {body}",
    }


# These hide the real packages.
FAKES = {
    "paramd/__init__.py": "",
    "transformers/__init__.py": "",
    "safetensors/__init__.py": "",
    **hooked("transformers.trainer"),
    **hooked("safetensors.torch"),
}


def test_each_hook_runs_once_right_after_its_module(worker):
    script = """
        import importlib.util, sys, transformers
        importlib.util.find_spec("transformers.trainer")
        print("paramd" in sys.modules)
        import transformers.trainer
        print(type(transformers.trainer.__spec__.loader).__name__)
        import safetensors.torch, transformers.trainer
    """
    assert worker(script, FAKES) == [
        "False",
        *("transformers.trainer", "hook", "SourceFileLoader"),
        *("safetensors.torch", "hook"),
    ]


def test_script_may_import_a_hooks_own_module_first(worker):
    script = f"import {hook_of('transformers.trainer')}; print('after')"
    assert worker(script, FAKES) == ["transformers.trainer", "hook", "after"]


def test_failing_hook_fails_every_import_of_its_module(worker):
    script = """
        for _ in range(2):
            try:
                import safetensors.torch
            except ZeroDivisionError:
                print("failed")
    """
    broken = hooked("safetensors.torch", "1 / 0")
    assert worker(script, FAKES | broken) == ["safetensors.torch", "failed"] * 2


def test_hooks_reach_spawned_processes(worker):
    script = """
        import multiprocessing
        def load():
            import transformers.trainer
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=load).start()
    """
    assert worker(script, FAKES) == ["transformers.trainer", "hook"]


def test_users_own_sitecustomize_still_runs(worker, tmp_path):
    files = {"site/sitecustomize.py": "print('mine'); owner = 'user'"}
    script = "import sitecustomize; print(sitecustomize.owner)"
    assert worker(script, files, {"PYTHONPATH": str(tmp_path / "site")}) == ["mine", "user"]


def test_local_rank_reaches_only_the_parsers_that_declare_it(worker):
    script = """
        import argparse, click, sys

        def parse(*options, words=None, **how):
            parser = argparse.ArgumentParser()
            for option in options:
                parser.add_argument(option, type=int, **how)
            print(vars(parser.parse_args(words)))

        parse()
        parse("--local_rank", default=-1)
        parse("--local-rank", required=True)
        parse("--local_rank", words=["--local_rank", "7"])

        @click.command()
        @click.option("--local_rank", default=-1)
        def main(local_rank):
            print(local_rank, sys.argv[1:])

        main()
    """
    ranks = [f"{{'local_rank': {rank}}}" for rank in (3, 3, 7)]
    assert worker(script, environment={"LOCAL_RANK": "3"}) == ["{}", *ranks, "3 []"]


ZERO_SCRIPT = """
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, Init
    import argparse, deepspeed, paramd, pytest, torch
    from deepspeed import zero

    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", "ds.json"])
    assert (args.deepspeed, args.deepspeed_config) == (True, "ds.json")
    assert ZeroParamStatus.NOT_AVAILABLE != ZeroParamStatus.AVAILABLE
    for _ in range(2):
        deepspeed.init_distributed(dist_backend="gloo")
    assert torch.distributed.get_world_size() == 1

    with deepspeed.zero.Init(config_dict_or_path={"zero_optimization": {"stage": 3}}), Init():
        model = torch.nn.Linear(3, 2)
    assert model.weight.shape == (2, 3) and not hasattr(model.weight, "ds_id")
    with zero.GatheredParameters(model.weight, modifier_rank=0):
        model.weight.data.fill_(2)
    with paramd.attach(model, name=JOB):
        with zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            assert model.weight.sum() == 12
            model.weight.data.zero_()
        assert model.weight.sum() == 0

    from deepspeed import utils
    model = torch.nn.Linear(3, 2)
    weight, exact = model.weight, torch.full((2, 3), 1 + 2**-12)
    optimizer = torch.optim.AdamW(model.parameters())
    with paramd.attach(model, optimizer, name=JOB + "-trained", dtype=torch.bfloat16) as job:
        model(torch.ones(3, dtype=torch.bfloat16)).sum().backward()
        for refused, remedy in [
            (lambda: utils.safe_set_full_fp32_param(weight, exact), "between steps"),
            (lambda: utils.safe_get_local_fp32_param(weight), "safe_get_full_fp32_param"),
            (lambda: utils.safe_get_full_optimizer_state(weight, "sum"), "has 'exp_avg'"),
            (lambda: utils.safe_set_full_optimizer_state(weight, exact, "exp_avg"), "load_state"),
        ]:
            with pytest.raises(paramd.Error, match=remedy):
                refused()
        utils.safe_set_full_grad(weight, 4 * utils.safe_get_full_grad(weight))
        utils.safe_update_full_grad_vectorized([weight], lambda gradient, _: gradient / 2)
        optimizer.step()
        moment = utils.safe_get_full_optimizer_state(weight, "exp_avg")
        assert torch.allclose(moment, torch.full((2, 3), 0.2))
        utils.safe_set_full_fp32_param(weight, exact)
        assert utils.safe_get_full_fp32_param(weight).equal(exact)
        assert job.state_dict(masters=True)["weight"].equal(exact) and weight.sum() == 6

    from deepspeed.ops.adam import FusedAdam
    assert issubclass(FusedAdam, torch.optim.Adam) and deepspeed.comm.get_world_size() == 1
    assert deepspeed.get_accelerator().device_name() == "cpu"
    ones = torch.ones(2, requires_grad=True)
    deepspeed.checkpointing.checkpoint(torch.square, ones).sum().backward()
    assert ones.grad.sum() == 4
    assert deepspeed.zero.Init()(torch.ones)(2).sum() == 2
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled
    kept_alive = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    assert kept_alive.is_zero3() and not is_deepspeed_zero3_enabled()
"""

STAND_IN_SCRIPT = """
    with pytest.raises(ImportError, match="deepspeed.sequence is not available.*own launcher"):
        from deepspeed.sequence import layer
    with pytest.raises(ImportError, match="tp_model_init is not available.*not installed"):
        from deepspeed import tp_model_init
    from deepspeed.pipe import PipelineModule
    for refused in (PipelineModule, deepspeed.moe.layer.MoE, deepspeed.init_inference):
        with pytest.raises(paramd.Error, match=refused.__name__ + " needs DeepSpeed"):
            refused(model)
    with pytest.raises(AttributeError, match="TiledLinear is not available"):
        zero.TiledLinear
    assert deepspeed.utils.set_z3_leaf_modules(model, [torch.nn.Linear]) == []
"""


def test_a_missing_name_fails_the_import_with_its_message(worker):
    """It is an ImportError, because Transformers' lazy imports would hide a paramd.Error."""
    files = {
        "transformers/__init__.py": "__version__ = '4.57.1'",
        "transformers/modeling_utils.py": "",
        "click/__init__.py": "__version__ = '10.0'",
        "click/core.py": "class Command: pass",
    }
    script = """
        for module in ("click.core", "transformers.modeling_utils"):
            try:
                __import__(module)
            except ImportError as error:
                print(error)
    """
    of_click, of_transformers = worker(script, files)
    assert "Command.parse_args, which click 10.0 does not have" in of_click
    assert "which Transformers 4.57.1 does not have" in of_transformers


@pytest.mark.parametrize("is_installed", [False, True])
def test_zero_3_names_are_harmless(worker, cluster, job_name, is_installed):
    environment = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment["PARAMD_ADDRESS"] = cluster.address
    script = ZERO_SCRIPT.replace("JOB", repr(job_name))
    if is_installed:
        environment = peer.environment() | environment
        script += "    assert deepspeed.DeepSpeedEngine\n"
    else:
        script += STAND_IN_SCRIPT
    worker(script, {"deepspeed/ds.json": "{}"}, environment)
