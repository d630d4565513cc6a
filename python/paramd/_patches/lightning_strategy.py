"""What paramd-run puts in the place of Lightning's DeepSpeed strategy."""

from __future__ import annotations

import os
from typing import Any

from lightning.pytorch import strategies

from paramd._patches.lightning_guards import guard_fabric, guard_fit
from paramd.lightning._strategy import Strategy


class DeepSpeedStrategy(Strategy):
    strategy_name = "deepspeed"
    zero_stage_3 = False  # Those who ask want to know whether weights must be gathered.

    def __init__(
        self, accelerator: Any = None, zero_optimization: bool = True, stage: int = 2, **more: Any
    ) -> None:
        config = more.pop("config", None)
        if config is None:
            config = os.environ.get("PL_DEEPSPEED_CONFIG_PATH")
        if config is None:
            more |= {"zero_optimization": zero_optimization, "stage": stage}
        super().__init__(config, accelerator=accelerator, **more)


def install() -> None:
    plain = strategies.DeepSpeedStrategy
    for entry in strategies.StrategyRegistry.values():
        if entry["strategy"] is plain:
            entry["strategy"] = DeepSpeedStrategy
    for module in (strategies, strategies.deepspeed):
        vars(module)["DeepSpeedStrategy"] = DeepSpeedStrategy
    guard_fabric("lightning.fabric")
    guard_fit(
        "lightning.pytorch",
        lambda strategy: isinstance(strategy, Strategy),
        "Pass strategy='paramd' or a DeepSpeed strategy",
    )
