"""Checkpoints: complete or absent, and enough to continue as if nothing had happened."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from rlhf_core.atomic import atomic_path, remove
from rlhf_core.distributed.sharding import local, part_like
from rlhf_core.errors import require_format
from rlhf_core.evaluation.gold import Assessment
from rlhf_core.models.adapters import has_adapters
from rlhf_core.models.loading import quietly
from rlhf_core.policy.objective import Objective
from rlhf_core.policy.validation import Evaluation

FORMAT = 2  # the state of a paced run holds its learning rate


class Progress(BaseModel):
    """The loop's own state. Random numbers, the data position and the schedule all follow from `step`."""

    format: int = FORMAT
    step: int = 0
    stopped: str | None = None
    best_step: int = 0
    baseline: Assessment | None = None
    evaluations: list[Evaluation] = []


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def policy_folder(self, step: int) -> Path:
        return self._path(step) / "policy"

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def save(self, objective: Objective, progress: Progress) -> None:
        """Only the newest checkpoint and the best are kept here."""
        state = {} if progress.stopped else objective.state()
        if not objective.policy.hardware.group.leads:
            objective.policy.save(self.folder)  # it hands over its slices of the weights, and writes nothing
            return
        with atomic_path(self._path(progress.step)) as draft:
            objective.policy.save(draft / "policy")
            if not progress.stopped:
                save_file(state, draft / "state.safetensors")
            (draft / "progress.json").write_text(progress.model_dump_json(), encoding="utf-8")
        for path in self.folder.glob("step-*"):
            if path != self._path(progress.step):
                remove(path / "state.safetensors" if path == self._path(progress.best_step) else path)

    def restore(self, objective: Objective) -> Progress | None:
        newest = objective.policy.hardware.group.agree(max(self.folder.glob("step-*"), default=None))
        if newest is None:
            return None
        progress = Progress.model_validate_json((newest / "progress.json").read_bytes())
        require_format(progress.format, FORMAT, str(newest))
        if not progress.stopped:
            model = objective.policy.model
            if not has_adapters(model):
                with quietly():
                    saved = type(model).from_pretrained(newest / "policy", dtype=model.dtype).state_dict()
                for name, own in model.state_dict().items():
                    local(own).copy_(part_like(saved[name], own))
            objective.restore(load_file(newest / "state.safetensors"))
        return progress
