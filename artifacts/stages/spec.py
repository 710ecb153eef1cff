"""What all stages share: reuse when nothing has changed, a child run in MLflow, and a folder for checkpoints."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_core.atomic import remove
from rlhf_core.console import say
from rlhf_core.hashing import digest
from rlhf_core.models.source import ModelSource
from rlhf_core.stages.setup import Workdir
from rlhf_pipeline.artifacts.adapter_versions import form_to_store
from rlhf_pipeline.artifacts.connection import is_shared
from rlhf_pipeline.artifacts.context import Destination
from rlhf_pipeline.artifacts.flavours import add_flavours
from rlhf_pipeline.artifacts.lease import require_lease
from rlhf_pipeline.artifacts.mirror import Mirror
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Files, Origin
from rlhf_pipeline.artifacts.reporter import RunReporter, checkpoint_name
from rlhf_pipeline.artifacts.runs import Run, Runs
from rlhf_pipeline.artifacts.stages.cache_keys import essentials
from rlhf_pipeline.artifacts.workspace import WORKERS_FOLDER

# Makes a stage's reporter, from its run and the function to call after each checkpoint.
MakeReporter = Callable[[Run, Callable[[], None]], RunReporter]


@dataclass(frozen=True)
class StageSpec:
    """One piece of work, by all that decides its result. Equal specs have equal keys, and share one result."""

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

    def stored_version(self) -> str | None:
        """The reference of the version that this work has already made, if it has."""
        assert self.kind is not None
        for name in self._names_to_search():
            version = self.destination.registry.find(self.version_name(name), self.kind, self.key)
            if version:
                if self.every_round:
                    say(f"{self.heading}: unchanged, using {version.ref}")
                return version.ref
        return None

    def finished_run(self) -> Run | None:
        """For work that makes no version: the run that already holds its result, if one does."""
        for name in self._names_to_search():
            run = Runs(self.destination.workspace, name, self.destination.experiment).find(self.key)
            if run and run.result() is not None:
                return run
        return None

    def version_name(self, name: str) -> str:
        return f"{name}+{self.part}" if self.part else name

    @contextmanager
    def open(self, make_reporter: MakeReporter) -> Iterator["OpenStage"]:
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
            with self._mirrored(run, folder) as on_saved, closing(make_reporter(run, on_saved)) as reporter:
                output.mkdir(parents=True)
                yield OpenStage(folder, output, destination.work_folder / WORKERS_FOLDER, reporter, self, run)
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


@dataclass(frozen=True)
class OpenStage(Workdir):
    """The working directory of a stage under way, with the means to publish its result."""

    spec: StageSpec
    run: Run

    def publish(self, details: Mapping[str, Any], trained_from: ModelSource | None = None) -> str:
        """Make a version of the `output` folder, and return its reference."""
        kind = self.spec.kind
        if kind in ("policy", "reward"):
            folder = form_to_store(self.spec.destination.registry, self.output, self.folder, trained_from)
            return self._publish_model(self.run.store_model(kind, folder), folder, details)
        return self._publish(self.run.store_data(self.output), details)

    def publish_checkpoint(self, checkpoint: Path, step: int, details: Mapping[str, Any]) -> str:
        """Make a version of a checkpoint. Training has already stored its files, so they are not copied again."""
        folder = form_to_store(self.spec.destination.registry, checkpoint, self.folder)
        return self._publish_model(self.run.store_model(checkpoint_name(step), folder, step), folder, details)

    def _publish_model(self, files: Files, folder: Path, details: Mapping[str, Any]) -> str:
        assert self.spec.kind is not None
        add_flavours(self.spec.destination.registry, self.spec.kind, files, folder)
        return self._publish(files, details)

    def _publish(self, files: Files, details: Mapping[str, Any]) -> str:
        spec = self.spec
        destination = spec.destination
        assert spec.kind is not None
        origin = Origin(spec.key, spec.settings, spec.inputs, {"round": destination.round, **details}, self.run.id)
        ref = destination.registry.publish(spec.version_name(destination.storage_name), spec.kind, files, origin).ref
        self.run.tags({"rlhf.output": ref})
        self.reporter.say(f"  Stored {ref}")
        return ref
