"""Sets a worker's import hooks, then gives way to any sitecustomize that this one hides."""

import importlib
import importlib.util
import os
import sys

# Each function is called without arguments, right after the script has imported that module.
AFTER_IMPORT = {
    "accelerate": "paramd._patches.accelerate:patch_accelerate",
    "argparse": "_paramd_early:patch_argparse",
    "click.core": "_paramd_early:patch_click",
    "deepspeed": "paramd._patches.deepspeed_api:patch_deepspeed",
    "lightning": "paramd._patches.lightning:patch_lightning",
    "lightning.fabric.plugins.io.torch_io": "paramd._patches.saves:patch_lightning",
    "lightning_fabric": "paramd._patches.lightning:patch_lightning_fabric",
    "llamafactory.hparams.parser": "paramd._patches.llamafactory:patch_parser",
    "llamafactory.launcher": "paramd._patches.llamafactory:patch_launcher",
    "llamafactory.model.loader": "paramd._patches.llamafactory:patch_loader",
    "llamafactory.v1.launcher": "paramd._patches.llamafactory:refuse_v1",
    "paramd._io.saves": "paramd._patches.saves:patch_torch",
    "pytorch_lightning": "paramd._patches.lightning:patch_pytorch_lightning",
    "safetensors.torch": "paramd._patches.saves:patch_safetensors",
    "torch.nn.parallel.distributed": "_paramd_early:watch_for_ddp",
    "transformers.integrations.deepspeed": "paramd._patches.transformers:patch_deepspeed_config",
    "transformers.modeling_utils": "paramd._patches.transformers:patch_loading",
    "transformers.trainer": "paramd._patches.transformers:patch_trainer",
    "transformers.training_args": "paramd._patches.transformers:patch_arguments",
    "trl.generation.vllm_generation": "paramd._patches.trl_vllm:patch_weight_sync",
    "trl.models.utils": "paramd._patches.trl_models:patch_model_utilities",
    "trl.trainer.ppo_trainer": "paramd._patches.trl_ppo:patch_ppo_trainer",
}

# If one of these packages is not installed, the function fills each module that the script imports.
STAND_INS = {"deepspeed": ("paramd._patches.deepspeed_api:fill", "0.20.4")}


def _start() -> None:
    # The modules beside this one can be found only until its folder leaves the path.
    importlib.import_module("_paramd_early")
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
