"""What paramd-run puts in the place of Lightning's DeepSpeed strategy."""

from __future__ import annotations

import os
from typing import Any

from paramd.lightning._strategy import Strategy


class DeepSpeedStrategy(Strategy):
    strategy_name = "deepspeed"
    zero_stage_3 = False  # Scripts read this to learn whether they must gather the weights.

    def __init__(
        self, accelerator: Any = None, zero_optimization: bool = True, stage: int = 2, **more: Any
    ) -> None:
        config = more.pop("config", None)
        if config is None:
            config = os.environ.get("PL_DEEPSPEED_CONFIG_PATH")
        if config is None:
            more |= {"zero_optimization": zero_optimization, "stage": stage}
        super().__init__(config, accelerator=accelerator, **more)
