"""Outages for a Trainer.

As a script for two ranks, `interrupted_trainer.py MODELS` trains each case into the folders
`unbroken-N` and `broken-N`.
"""

import sys
from pathlib import Path

import transformers

import tiny_trl
from outages import cause_outage

CASES = [
    # Both trainers have collectives inside their micro-batches.
    {"kind": "SFT", "max_steps": 5},
    {"kind": "GRPO", "max_steps": 5},
]


class Outages(transformers.TrainerCallback):
    """`on_step_end=[2]` causes an outage when that event first comes with 2 steps taken."""

    def __init__(self, wait=False, **steps_by_event):
        self.pending = {(event, x) for event, steps in steps_by_event.items() for x in steps}
        for event in steps_by_event:

            def strike(args, state, control, event=event, **_):
                if (event, state.global_step) in self.pending:
                    self.pending.remove((event, state.global_step))
                    cause_outage(wait)

            setattr(self, event, strike)


class OutageThatAbortsOneRank(transformers.TrainerCallback):
    """Rank 0 has begun the step when the outage comes. Rank 1 rejoins, and only then begins."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 3:
            if args.process_index == 0:
                next(model.parameters()).sum()
                cause_outage(wait=True)
            self.trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    for number, case in enumerate(CASES):
        for name in ("unbroken", "broken"):
            transformers.set_seed(0)
            trainer = tiny_trl.build(
                models=Path(sys.argv[1]), output_dir=f"{name}-{number}", **case
            )
            if name == "broken":
                trainer.add_callback(OutageThatAbortsOneRank(trainer))
                if trainer.args.process_index == 1:
                    trainer.add_callback(Outages(on_pre_optimizer_step=[0], on_optimizer_step=[1]))
            trainer.train()
            trainer.save_model()
            trainer.save_state()
