"""A stage under way, and the ways in which it makes its result a version."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.rounds.outputs import numbers_in, save_comparisons, save_demonstrations
from rlhf_core.rounds.setup import Workdir
from rlhf_pipeline.artifacts.runs.reporter import checkpoint_name
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.versions.adapters import form_to_store
from rlhf_pipeline.artifacts.versions.flavours import add_flavours
from rlhf_pipeline.artifacts.versions.registry import Files, Origin, Registry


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
        return self.publish(asdict(save_demonstrations(answers, self)))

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
