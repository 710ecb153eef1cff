"""What all stages share: reuse when nothing has changed, a child run in MLflow, and a folder for checkpoints."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.rounds.outputs import numbers_in, save_comparisons, save_demonstrations
from rlhf_core.rounds.setup import Workdir
from rlhf_core.runtime.atomic import remove
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.runs.mirror import Mirror
from rlhf_pipeline.artifacts.runs.opening import Runs
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.connection import is_shared
from rlhf_pipeline.artifacts.store.lease import require_lease
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.store.workspace import WORKERS_FOLDER
from rlhf_pipeline.artifacts.versions.adapters import form_to_store
from rlhf_pipeline.artifacts.versions.flavours import add_flavours
from rlhf_pipeline.artifacts.versions.registry import Files, Origin, Registry
from rlhf_pipeline.tasks.wiring.cache_keys import essentials
from rlhf_pipeline.tasks.wiring.context import Destination
from rlhf_pipeline.tasks.wiring.prefect_ui import link_back
from rlhf_pipeline.tasks.wiring.reporting import StageReporter, checkpoint_name

T = TypeVar("T")


@dataclass(frozen=True)
class OpenStage(Workdir):
    """The working directory of a stage under way, with the means to publish its result."""

    run: Run
    registry: Registry
    title: str
    name: str  # that its version is stored under
    kind: str | None  # of that version
    origin: Origin  # what its result is made from

    def publish(self, details: Mapping[str, Any], trained_from: ModelSource | None = None) -> str:
        """Make a version of the `output` folder, and return its reference."""
        if self.kind in ("policy", "reward"):
            folder = form_to_store(self.registry, self.output, self.folder, trained_from)
            return self._publish_model(self.run.store_model(self.kind, folder), folder, details)
        return self._publish(self.run.store_data(self.output), details)

    def publish_checkpoint(self, checkpoint: Path, step: int, details: Mapping[str, Any]) -> str:
        """Make a version of a checkpoint. Training has already stored its files, so they are not copied again."""
        folder = form_to_store(self.registry, checkpoint, self.folder)
        return self._publish_model(self.run.store_model(checkpoint_name(step), folder, step), folder, details)

    def publish_comparisons(self, comparisons: Sequence[Comparison], **details: object) -> str:
        counts = save_comparisons(comparisons, self)
        return self.publish({"stage": self.title, **numbers_in(counts), "voters": counts.voters, **details})

    def publish_demonstrations(self, answers: Sequence[AnsweredPrompt]) -> str:
        return self.publish(save_demonstrations(answers, self))

    def _publish_model(self, files: Files, folder: Path, details: Mapping[str, Any]) -> str:
        assert self.kind is not None
        add_flavours(self.registry, self.kind, files, folder)
        return self._publish(files, details)

    def _publish(self, files: Files, details: Mapping[str, Any]) -> str:
        assert self.kind is not None
        origin = replace(self.origin, details={**self.origin.details, **details})
        ref = self.registry.publish(self.name, self.kind, files, origin).ref
        self.run.tags({"rlhf.output": ref})
        self.reporter.say(f"  Stored {ref}")
        return ref


@dataclass(frozen=True)
class StageResult:
    values: dict[str, Any]
    run_id: str  # of the MLflow run that holds them
    is_reused: bool


@dataclass(frozen=True)
class Stage:
    """One piece of work, by all that decides its result. Equal stages have equal keys, and share one result."""

    destination: Destination
    title: str
    settings: dict[str, Any]
    inputs: dict[str, str]  # for each role, a reference or the identity of something outside the workspace
    kind: str | None = None  # of the version that it makes, if it makes one
    part: str | None = None  # a by-product is stored under `NAME+PART`
    every_round: bool = True  # False if later rounds use the same result

    @property
    def key(self) -> str:
        number = self.destination.round if self.every_round else None
        return digest(self.title, self.part, number, essentials(self.settings, self.destination.settings), self.inputs)

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def version(self, work: Callable[[OpenStage], str], before: Callable[[], str | None] = lambda: None) -> str:
        """The reference of the version that `work` publishes. The work is done only if none is stored yet.

        `before` is called ahead of the work and its MLflow run. It may refuse bad input, or return another version that
        makes the work needless.
        """
        stored = self.stored_version()
        if stored and self.every_round:
            say(f"{self.heading}: unchanged, using {stored}")
        return stored or before() or self.carry_out(work)

    def result(self, work: Callable[[OpenStage], dict[str, Any]]) -> StageResult:
        """What `work` returns, for a stage that makes no version. It is stored as JSON, and worked out only once."""
        for name in self._names_to_search():
            run = Runs(self.destination.workspace, name, self.destination.experiment).find(self.key)
            stored = run.result() if run else None
            if run and stored is not None:
                return StageResult(stored, run.id, is_reused=True)
        with self._open() as stage:
            values = work(stage)
            stage.run.store_result(values)
        return StageResult(values, stage.run.id, is_reused=False)

    def carry_out(self, work: Callable[[OpenStage], T]) -> T:
        """Do the work, whatever is stored."""
        with self._open() as stage:
            return work(stage)

    def stored_version(self) -> str | None:
        """The reference of the version that this work has already made, if it has."""
        assert self.kind is not None
        for name in self._names_to_search():
            version = self.destination.registry.find(self._version_name(name), self.kind, self.key)
            if version:
                return version.ref
        return None

    def _version_name(self, name: str) -> str:
        return f"{name}+{self.part}" if self.part else name

    @contextmanager
    def _open(self) -> Iterator[OpenStage]:
        """Start the work's run, or reopen it after an interruption. Its folder is removed once the work succeeds."""
        destination = self.destination
        say(self.heading)
        folder = destination.work_folder / re.sub(r"[^\w -]", "_", self.title[:80]) / self.key[:16]
        runs = Runs(destination.workspace, destination.storage_name, destination.experiment)
        params = self.settings | {"inputs": self.inputs}
        if not folder.exists() and any(folder.parent.glob("*/step-*")):
            changes = "; ".join(runs.changes_since_last(self.title, params)) or "other settings or inputs"
            say(
                f"  Starting afresh. An interrupted attempt had {changes}. Its checkpoint is kept until the round ends."
            )
        tags = {"rlhf.stage": self.title, "rlhf.round": str(destination.round)}
        run_name = f"{destination.name} round {destination.round}: {self.title}" if destination.round else self.title
        with runs.open(self.key, run_name, tags, destination.run_id) as run:
            run.params(params)
            run.inputs({role: destination.registry.get(ref) for role, ref in self.inputs.items() if is_reference(ref)})
            output = folder / "output"
            remove(output)
            with self._mirrored(run, folder) as on_saved, closing(StageReporter(run, on_saved)) as reporter:
                output.mkdir(parents=True)
                link_back(destination.workspace, run)
                yield OpenStage(
                    folder=folder,
                    output=output,
                    processes=destination.work_folder / WORKERS_FOLDER,
                    reporter=reporter,
                    run=run,
                    registry=destination.registry,
                    title=self.title,
                    name=self._version_name(destination.storage_name),
                    kind=self.kind,
                    origin=Origin(self.key, self.settings, self.inputs, {"round": destination.round}, run.id),
                )
        remove(folder)

    def _names_to_search(self) -> list[str]:
        """A sweep may use what the recipe's own rounds have made."""
        return list(dict.fromkeys([self.destination.name, self.destination.storage_name]))

    @contextmanager
    def _mirrored(self, run: Run, folder: Path) -> Iterator[Callable[[], None]]:
        """Keep a copy of the folder in a shared store, so that another worker can resume.

        Yields the function to call after each checkpoint.
        """
        if not is_shared():
            yield lambda: None
            return
        mirror = Mirror(self.destination.workspace, run.id)

        def push() -> None:
            require_lease(self.destination.workspace, self.destination.name)
            mirror.push(folder)

        mirror.pull(folder)
        yield push
        mirror.clear()
