"""Checkpoints of a training run. Each is complete or absent, and is enough to continue as if nothing had happened.

A checkpoint is a folder `step-NNNNNNNN` that holds `policy/` (a transformers model, or with LoRA its adapter),
`progress.json` and, unless the run has ended, `state/` (the trained weights in fp32, the optimisers and the like).
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors.torch import load_file

from rlhf_core import migrations
from rlhf_core.distributed.sharding import local, part_like
from rlhf_core.distributed.state_files import load_state, save_state
from rlhf_core.errors import require_format
from rlhf_core.evaluation.assessment import Assessment
from rlhf_core.models.adapters import has_adapters
from rlhf_core.models.settings import StoredType
from rlhf_core.models.storage.loading import quietly
from rlhf_core.policy.objective import Objective
from rlhf_core.policy.validation import Evaluation
from rlhf_core.runtime.atomic import remove

FORMAT = 5
STATE_FOLDER = "state"


class Progress(BaseModel):
    """How far the training loop has come. Random numbers, the data position and the schedule all follow from `step`."""

    format: int = FORMAT
    step: int = 0  # the last step that is done
    stopped: str | None = None  # why training ended; None while it goes on
    best_step: int = 0  # the step whose policy is the run's result: the evaluation judge's pick, or else the latest
    # The original policy's judged validation answers. None if no judge evaluates the run.
    baseline: Assessment | None = None
    champion: Assessment | None = None  # those of the policy that training began from, unless that is the original
    evaluations: list[Evaluation] = []  # on the validation prompts, oldest first, from step 0


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one run, in one folder. Only the newest and the best are kept."""

    folder: Path
    stored_type: StoredType = "base"  # of `policy/`

    def policy_folder(self, step: int) -> Path:
        """Where the policy of that step lies: a transformers model or, with LoRA, its adapter."""
        return self._step_folder(step) / "policy"

    def save(self, objective: Objective, progress: Progress) -> None:
        """Write a checkpoint of the current step. Every process must call this, and writes its own shards."""
        group = objective.policy.hardware.group
        progress.format = FORMAT  # it may have come from an older checkpoint
        with group.atomic_folder(self._step_folder(progress.step)) as draft:
            objective.policy.save(draft / "policy", self.stored_type, merge=False)
            if not progress.stopped:
                save_state(objective.state(), draft / STATE_FOLDER, group)
            if group.is_main:
                (draft / "progress.json").write_text(progress.model_dump_json(), encoding="utf-8")
        if group.is_main:
            self._remove_older(progress)

    def restore(self, objective: Objective) -> Progress | None:
        """Load the newest checkpoint into the objective, and return its progress. None if there is no checkpoint.

        A run that has ended has nothing to continue, so its weights are not loaded.
        """
        newest = max(self.folder.glob("step-*"), default=None)
        newest = objective.policy.hardware.group.broadcast(newest)  # all processes follow the first one's choice
        if newest is None:
            return None
        progress = Progress.model_validate_json((newest / "progress.json").read_bytes())
        require_format(progress.format, FORMAT, str(newest))
        if progress.stopped:
            return progress
        if progress.format < 4:  # its evaluations are of sampled openings, and cannot be set against whole answers
            progress = Progress(step=progress.step)
        if (newest / migrations.POLICY_STATE_FILE).exists():
            _restore_old_format(objective, newest)
        else:
            objective.restore(load_state(newest / STATE_FOLDER, objective.state()))
        return progress

    def _step_folder(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _remove_older(self, progress: Progress) -> None:
        """Remove all checkpoints but the newest and the best. An older best one loses its state for resuming."""
        newest = self._step_folder(progress.step)
        best = self._step_folder(progress.best_step)
        for checkpoint in self.folder.glob("step-*"):
            if checkpoint == newest:
                continue
            if checkpoint == best:
                remove(checkpoint / STATE_FOLDER)
                remove(checkpoint / migrations.POLICY_STATE_FILE)
            else:
                remove(checkpoint)


def _restore_old_format(objective: Objective, checkpoint: Path) -> None:
    # With LoRA, `policy/` has the adapters merged in, so it is not loaded. The state holds the adapters themselves.
    if not has_adapters(objective.policy.model):
        _load_weights(objective.policy.model, checkpoint / "policy")
    objective.restore(load_file(checkpoint / migrations.POLICY_STATE_FILE))


def _load_weights(model: Any, folder: Path) -> None:
    """Copy a saved model's weights into `model`. Where weights are sharded, each process takes its own slice."""
    with quietly():
        saved = type(model).from_pretrained(folder, dtype=model.dtype).state_dict()
    for name, weight in model.state_dict().items():
        local(weight).copy_(part_like(saved[name], weight))
