"""What all stages share: reuse when nothing changed, a child run, a folder for checkpoints."""

import gc
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from rlhf_core.atomic import remove
from rlhf_core.console import say
from rlhf_core.distributed.launch import run_across
from rlhf_core.errors import PassingFault, RlhfError
from rlhf_core.hashing import digest
from rlhf_pipeline.artifacts.connection import is_shared
from rlhf_pipeline.artifacts.lease import require_lease
from rlhf_pipeline.artifacts.mirror import Mirror
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Files, Origin
from rlhf_pipeline.artifacts.runs import Run, Runs
from rlhf_pipeline.tasks.cache_keys import essentials
from rlhf_pipeline.tasks.job import Job, Place
from rlhf_pipeline.tasks.live import link_both_ways
from rlhf_pipeline.tasks.reporter import StageReporter

P = ParamSpec("P")
R = TypeVar("R")
HALVINGS = 3
SECONDS_BEFORE_RETRIES = [2.0, 15.0, 60.0]


def stage_task(function: Callable[P, R]) -> Task[P, R]:
    """Reuse is decided by the registry, so Prefect's own cache stays off. A retry starts from the last checkpoint."""
    name = function.__name__.replace("_", "-")
    return task(
        name=name,
        task_run_name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(SECONDS_BEFORE_RETRIES),
        retry_delay_seconds=SECONDS_BEFORE_RETRIES,
        retry_condition_fn=_is_passing,
    )(_within_memory(function))


def _within_memory(function: Callable[..., R]) -> Callable[..., R]:
    """A GPU's lack of memory can be caught. The stage then goes on from its checkpoint, with passes half the size."""

    @wraps(function)
    def attempt(job: Any, *arguments: Any, **options: Any) -> R:
        for left in reversed(range(HALVINGS + 1)):
            try:
                return function(job, *arguments, **options)
            except torch.OutOfMemoryError:
                if not (left and isinstance(job, Job)):
                    break
            gc.collect()  # outside the handler, whose traceback holds the models
            torch.cuda.empty_cache()
            own = job.recipe.hardware
            halved = {key: max(1, getattr(own, key) // 2) for key in ("micro_batch_tokens", "sampling_rows")}
            job = replace(job, recipe=job.recipe.model_copy(update={"hardware": own.model_copy(update=halved)}))
            say(
                "  Out of memory. Trying passes of {} tokens, and sampling {} answers at once.".format(*halved.values())
            )
        raise RlhfError("The device is out of memory. `rlhf plan` shows what takes it, and what to change.")

    return attempt


def _is_passing(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    passing = isinstance(state.data, PassingFault)
    if passing and task_run.run_count <= len(SECONDS_BEFORE_RETRIES):
        say(f"  {state.data}. Trying again.")
    return passing


@dataclass(frozen=True)
class Stage:
    place: Place
    title: str
    settings: dict[str, Any]
    inputs: dict[str, str]
    kind: str | None = None  # of the version that it makes, if it makes one
    part: str | None = None  # a by-product is stored under `NAME+PART`
    every_round: bool = True

    @property
    def key(self) -> str:
        number = self.place.round if self.every_round else None
        return digest(self.title, self.part, number, essentials(self.settings), self.inputs)

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    @property
    def shelves(self) -> list[str]:
        """The names under which its work may already be. It stores under the last."""
        return list(dict.fromkeys([self.place.name, self.place.shelf]))

    def name_on(self, shelf: str) -> str:
        return f"{shelf}+{self.part}" if self.part else shelf

    def reusable(self) -> str | None:
        """The version that this stage has already made."""
        assert self.kind is not None
        found = (self.place.registry.find(self.name_on(shelf), self.kind, self.key) for shelf in self.shelves)
        version = next(filter(None, found), None)
        if version and self.every_round:
            say(f"{self.heading}: unchanged, using {version.ref}")
        return version.ref if version else None

    def reusable_run(self) -> Run | None:
        """For a stage that makes no version: the run that already holds its result."""
        found = (Runs(self.place.workspace, shelf, self.place.experiment).find(self.key) for shelf in self.shelves)
        return next((run for run in found if run and run.result() is not None), None)

    @contextmanager
    def open(self) -> Iterator["OpenStage"]:
        place = self.place
        say(self.heading)
        tags = {"rlhf.stage": self.title, "rlhf.round": str(place.round)}
        folder = place.work / re.sub(r"[^\w -]", "_", self.title[:80]) / self.key[:16]
        if not folder.exists() and any(folder.parent.glob("*/step-*")):
            say("  Starting afresh: an interrupted attempt had other settings or inputs. With those, it continues.")
        with place.runs.open(self.key, self.title, tags, place.run_id) as run:
            link_both_ways(place.workspace, run, self.heading)
            run.params(self.settings | {"inputs": self.inputs})
            run.inputs({role: place.registry.get(ref) for role, ref in self.inputs.items() if is_reference(ref)})
            with self._kept_in_the_store(run, folder) as keep, closing(StageReporter(run, keep)) as reporter:
                (folder / "output").mkdir(parents=True)
                yield OpenStage(self, run, reporter, folder)
        remove(folder)

    @contextmanager
    def _kept_in_the_store(self, run: Run, folder: Path) -> Iterator[Callable[[], None]]:
        """Yields what to call after each checkpoint."""
        remove(folder / "output")
        if not is_shared():
            yield lambda: None
            return
        mirror = Mirror(self.place.workspace, run.id)

        def keep() -> None:
            require_lease(self.place.workspace, self.place.name)
            mirror.push(folder)

        mirror.pull(folder)
        yield keep
        mirror.clear()


@dataclass(frozen=True)
class OpenStage:
    stage: Stage
    run: Run
    reporter: StageReporter
    folder: Path  # survives an interruption

    @property
    def output(self) -> Path:
        return self.folder / "output"

    def across(self, work: Callable[..., R], **served: Any) -> R:
        """In as many processes as the recipe asks for."""
        job = self.stage.place
        assert isinstance(job, Job)
        return run_across(job.recipe.hardware, job.work / "processes", work, self.reporter, **served)

    def publish(self, details: Mapping[str, Any], files: Files | None = None) -> str:
        """Make a version of `files` or, by default, of the `output` folder."""
        stage = self.stage
        assert stage.kind is not None
        if files is None:
            is_model = stage.kind in ("policy", "reward")
            files = self.run.store_model(stage.kind, self.output) if is_model else self.run.store_data(self.output)
        origin = Origin(stage.key, stage.settings, stage.inputs, {"round": stage.place.round, **details}, self.run.id)
        ref = stage.place.registry.publish(stage.name_on(stage.place.shelf), stage.kind, files, origin).ref
        self.run.tags({"rlhf.output": ref})
        self.reporter.say(f"  Stored {ref}")
        return ref
