"""Lightning's Trainer, with the weights and the optimizer's state on paramd shards."""

from lightning.pytorch.strategies import StrategyRegistry

from paramd._upstream import check

check("Lightning")

from paramd.lightning._strategy import Strategy  # noqa: E402

__all__ = ["Strategy"]

StrategyRegistry.register("paramd", Strategy, "Weights and optimizer state on paramd shards", True)
