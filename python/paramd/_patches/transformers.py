"""Makes Transformers' own loader, arguments and Trainer behave as paramd's."""

from __future__ import annotations

import importlib

from paramd import _pretrained
from paramd._upstream import check, patch, wrap


def patch_loading() -> None:
    check("from_pretrained")
    wrap("transformers.modeling_utils", "convert_and_load_state_dict_in_model")(_pretrained.load)
    patch("transformers.modeling_utils:PreTrainedModel", _apply=_pretrained.apply)


def patch_deepspeed_config() -> None:
    """HfDeepSpeedConfig would make from_pretrained give the weights to rank 0 alone."""

    def inert_config(config_file_or_dict: object) -> object:
        # Accelerate's class needs no DeepSpeed. Importing it during the patch would be circular.
        module = importlib.import_module("accelerate.utils.deepspeed")
        return module.HfDeepSpeedConfig(config_file_or_dict)

    patch(
        "transformers.integrations.deepspeed",
        set_hf_deepspeed_config=lambda config: None,
        HfDeepSpeedConfig=inert_config,
    )


def patch_trainer() -> None:
    check("Trainer")
    importlib.import_module("paramd.transformers._trainer").install()
