"""Sets a worker's import hooks, then gives way to any sitecustomize that this one hides."""

import importlib
import importlib.util
import os
import sys

# Each function is called without arguments, right after the script has imported that module.
AFTER_IMPORT = {
    "accelerate": "paramd.accelerate._accelerator:install",
    "argparse": "_paramd_local_rank:install_in_argparse",
    "click.core": "_paramd_local_rank:install_in_click",
    "deepspeed": "paramd._patches.deepspeed_api:install",
    "lightning": "paramd._patches.lightning_strategy:install",
    "lightning.fabric.plugins.io.torch_io": "paramd._io.saves:install_in_lightning",
    "lightning_fabric": "paramd._patches.lightning_guards:guard_fabric",
    "llamafactory.hparams.parser": "paramd._patches.llamafactory:install_in_parser",
    "llamafactory.launcher": "paramd._patches.llamafactory:install_in_launcher",
    "llamafactory.model.loader": "paramd._patches.llamafactory:install_in_loader",
    "llamafactory.v1.launcher": "paramd._patches.llamafactory:refuse_v1",
    "paramd._io.saves": "paramd._io.saves:install_in_torch",
    "pytorch_lightning": "paramd._patches.lightning_guards:guard_pytorch_lightning",
    "safetensors.torch": "paramd._io.saves:install_in_safetensors",
    "torch.nn.parallel.distributed": "_paramd_ddp:install",
    "transformers.integrations.deepspeed": "paramd._patches.deepspeed_api:install_in_transformers",
    "transformers.modeling_utils": "paramd._pretrained:install",
    "transformers.trainer": "paramd.transformers._trainer:install",
    "transformers.training_args": "paramd.transformers._arguments:install",
    "trl.trainer.ppo_trainer": "paramd._patches.trl_ppo:install",
}

# Where such a package is not installed, the function fills each of its modules that is imported.
STAND_INS = {"deepspeed": "paramd._patches.deepspeed_api:fill"}


def _start() -> None:
    # The modules beside this one can be found only until its folder leaves the path.
    importlib.import_module("_paramd_ddp")
    importlib.import_module("_paramd_local_rank")
    hooks = importlib.import_module("_paramd_import_hooks")
    sys.meta_path.insert(0, hooks.ImportHooks(AFTER_IMPORT, STAND_INS))

    sys.path.remove(os.path.dirname(__file__))
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
