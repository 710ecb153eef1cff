"""Giving sources what only a workspace knows: its erased users, and a copy of the traces that `mlflow:` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeVar
from uuid import uuid4

from rlhf_core.data.logs.copies import write_copy
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import Source
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.erased import erased_users
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.traces.experiments import Copy, Experiment
from rlhf_pipeline.artifacts.traces.outbox import deliver_waiting

S = TypeVar("S", bound=Source)


class Copier(Protocol):
    """Returns a file with the traces of an `mlflow:` source."""

    def __call__(self, source: Source, *, rated_only: bool) -> Path: ...


def in_workspace(workspace: Workspace, source: S, copy: Copier, *, rated_only: bool = True) -> S:
    """Return the source, ready to be read."""
    erased = erased_users(workspace)
    source = source.in_workspace(erased)
    if source.experiment is None:
        return source
    deliver_waiting(workspace, source.experiment)
    return source.in_workspace(erased, copy(source, rated_only=rated_only))


def recipe_in_workspace(workspace: Workspace, recipe: Recipe, copy: Copier) -> Recipe:
    """Return the recipe with its prompts, its preferences and its demonstrations ready to be read."""
    changes: dict[str, Any] = {}
    if recipe.prompts:
        changes["prompts"] = in_workspace(workspace, recipe.prompts, copy, rated_only=False)
    for name, section in (("preferences", recipe.preferences), ("sft", recipe.sft)):
        if section and section.sources:
            sources = tuple(in_workspace(workspace, source, copy) for source in section.sources)
            changes[name] = section.model_copy(update={"sources": sources})
    return recipe.model_copy(update=changes)


@contextmanager
def temporary_copier(workspace: Workspace) -> Iterator[Copier]:
    """For commands that store nothing. The copies are gone after the block."""
    with TemporaryDirectory() as folder:

        def copy(source: Source, *, rated_only: bool) -> Path:
            reading: Reading[None] = Reading(source.source)
            traces = Copy().updated(Experiment.of(workspace, source), source, reading, rated_only=rated_only).traces
            for remark in reading.remarks():
                say(f"{source.source}: {remark}")
            path = Path(folder, uuid4().hex)
            write_copy(path, traces)
            return path

        yield copy
