"""What becomes of a run's jobs once its workers are gone, and what the user is told of them."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from paramd._frameworks.names import is_own_snapshot, is_reading_name, is_reference_name
from paramd._io.notes import Inbox
from paramd._native import Error, delete_job, snapshot_names
from paramd._run.messages import say
from paramd._run.options import Options, command_to_export
from paramd._run.progress import Progress
from paramd._run.shards import Shards


@dataclass(frozen=True, kw_only=True)
class Ending:
    options: Options
    name: str
    address: str
    shards: Shards | None  # It is None unless shard 0 is on this node.
    inbox: Inbox
    at_start: Progress
    now: Progress | None  # It is None if the cluster does not answer, or is another node's.
    can_go_on: bool

    def finish(self, *, succeeded: bool) -> bool:
        """Returns False if jobs that should be kept were not saved."""
        if succeeded and self._went_without_paramd():
            say(
                "no worker attached a model, so the script ran without paramd. It needs "
                "Transformers' Trainer, Accelerate, Lightning or paramd.attach, in a Python that "
                "keeps PYTHONPATH"
            )
        if self.shards is not None:
            return self._stop(self.shards, succeeded)
        if self.options.address is not None:
            self._delete_read_only_jobs(succeeded)
            if not succeeded and self._has_steps():
                self._say_how_to_go_on("the cluster keeps the committed steps")
        return True

    def _stop(self, shards: Shards, succeeded: bool) -> bool:
        """Only a folder that is known to hold nothing of value is removed."""
        must_go_on = not succeeded and self._has_steps()
        named = self._named_snapshots(stays=must_go_on or self.options.data_dir is not None)
        unsaved = self._unsaved_jobs()
        is_needed = named is None or bool(named or unsaved) or must_go_on
        if is_needed:
            say("saving the jobs")
        is_saved = shards.stop(is_needed=is_needed)
        for job, names in (named or {}).items():
            listed = ", ".join(map(repr, names))
            say(f"the snapshots of job {job!r} stay in {shards.home}: {listed}")
        if must_go_on:
            what = "committed steps" if is_saved else "last snapshots"
            self._say_how_to_go_on(f"the {what} are in {shards.home}")
        elif named is None:
            say(f"the shards did not say what they hold, so {shards.data_dir} stays")
        for job, step in unsaved.items() if succeeded else ():
            if job in self.inbox.ever_attached and job not in self.inbox.attached:
                say(f"job {job!r}, from before a restart, stays in {shards.home}")
                continue
            say(
                f"the script was not seen to save job {job!r} at its last step, {step}, so it "
                f"stays in {shards.home}. To get the model, run this:\n"
                f"  {command_to_export(job, shards.data_dir, shards.given_snapshot_dir)}"
            )
        return is_saved

    def _jobs_of_this_run(self) -> dict[str, int]:
        """Returns each job's step. A --data-dir may also hold the jobs of earlier runs."""
        return {
            job: step
            for job, step in (self.now.steps if self.now else {}).items()
            if job in self.inbox.ever_attached or step != self.at_start.steps.get(job)
        }

    def _went_without_paramd(self) -> bool:
        """A tool that was started for the jobs in a --data-dir is not meant to attach."""
        if self.inbox.ever_attached or self.inbox.uses_ddp or self.now is None:
            return False
        if self.shards is not None:
            return not self.now.steps
        return not self._jobs_of_this_run()

    def _unsaved_jobs(self) -> dict[str, int]:
        jobs = self._jobs_of_this_run().items()
        return {job: step for job, step in jobs if step and (job, step) not in self.inbox.saved}

    def _is_in_doubt(self) -> bool:
        """Whether the cluster cannot say how far this run's jobs are."""
        if self.now is None or not self.now.ready:
            return True
        return not self.now.unknown.isdisjoint(self._jobs_of_this_run())

    def _named_snapshots(self, *, stays: bool) -> dict[str, list[str]] | None:
        """Returns the user's own snapshots by job, or None if the cluster cannot tell.

        A name that merely looks like an adapter's is left out only if the folder `stays` anyway.
        """
        if self._is_in_doubt():
            return None
        named = {}
        for job in self._jobs_of_this_run():
            try:
                requested = snapshot_names(self.address, job, with_automatic=False)
            except Error:
                return None
            names = [name for name in requested if (job, name) not in self.inbox.own_snapshots]
            if names := [name for name in names if not (stays and is_own_snapshot(name))]:
                named[job] = names
        return named

    def _delete_read_only_jobs(self, succeeded: bool) -> None:
        """Reference models would otherwise pile up in a cluster that outlives its runs."""
        for job in self.now.steps if self.now is not None and self.now.ready else ():
            # To resume, a failed run needs the references that were synced with its model.
            if is_reading_name(job, self.name) or (succeeded and is_reference_name(job, self.name)):
                with contextlib.suppress(Error):  # Another node still uses it, or has deleted it.
                    requested = snapshot_names(self.address, job, with_automatic=False)
                    if all(map(is_own_snapshot, requested)):
                        delete_job(self.address, job)

    def _has_steps(self) -> bool:
        """Whether the run has committed steps to resume from. It is true if in doubt."""
        if self.now is None or self._is_in_doubt():
            return True
        if self.shards is not None:
            return any(self.now.steps.values())
        return self.now.has_steps_beyond(self.at_start) or any(
            step > 0 for job, step in self.now.steps.items() if job.startswith(self.name)
        )

    def _say_how_to_go_on(self, state: str) -> None:
        data_dir = self.shards.data_dir if self.shards else None
        command = self.options.command_to_go_on(self.name, data_dir)
        others = ", and the other nodes as before" if self.options.config.max_nodes > 1 else ""
        when = "To go on" if self.can_go_on else "Once the script can go on"
        say(f"{state}. {when}, run this{others}:\n  {command}")
