"""Several reward models, or heads, that act as one reward (Coste et al. 2023).

A "member" is one head of one model. A "criterion", such as helpfulness or safety, may have members of its own. Raw
scores become a reward in three steps: each member is normalised, the members of each criterion are combined, and the
criteria are weighed against each other.

Shapes: M members, N answers.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from rlhf_core.data.records import Prompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.models.settings import TextFormat
from rlhf_core.models.storage.files import MEMBER
from rlhf_core.models.storage.source import ModelSource, read_notes, write_notes
from rlhf_core.reward.model import RewardModel, mean_and_std
from rlhf_core.reward.process import ProcessModel
from rlhf_core.reward.settings import Blend, Kind


class Manifest(BaseModel):
    """How an ensemble's members are normalised and blended. It is stored beside the members' folders."""

    blend: Blend
    criteria: list[str | None]  # of each model; None in an ensemble without criteria
    member_means: list[float]  # of each head of each model
    member_stds: list[float]
    # The mean and deviation of each criterion's combined members, since `min` and other rules shift them from 0 and 1.
    levels: dict[str, tuple[float, float]] = {}
    mean: float = 0.0  # of the blend, in the units of `raw_scores`
    std: float = 1.0


def combine(scores: np.ndarray, blend: Blend) -> np.ndarray:
    """Combine the [M, N] normalised scores of one criterion's members into [N], by the blend's rule."""
    if blend.combine == "min":
        return scores.min(axis=0)
    mean = scores.mean(axis=0)
    if blend.combine == "mean":
        return mean
    uncertainty = scores.std(axis=0) if blend.combine == "mean-std" else scores.var(axis=0)
    return mean - blend.uncertainty_weight * uncertainty


def weigh(scores: dict[str, np.ndarray], blend: Blend) -> np.ndarray:
    """Return the weighted mean of the criteria's [N] scores.

    An answer below a criterion's floor gets at most that criterion's score, less its penalty.
    """
    weights = [criterion.weight for criterion in blend.criteria.values()]
    reward = np.average([scores[name] for name in blend.criteria], axis=0, weights=weights)
    for name, criterion in blend.criteria.items():
        if criterion.floor is not None:
            penalised = np.minimum(reward, scores[name]) - criterion.penalty
            reward = np.where(scores[name] < criterion.floor, penalised, reward)
    return reward


class Ensemble:
    """Several reward models that score answers through the same methods as one `RewardModel`."""

    def __init__(self, models: Sequence[RewardModel], manifest: Manifest) -> None:
        self.models = list(models)
        self.manifest = manifest
        heads = [model.scoring.heads for model in models]
        self._member_criteria = np.repeat(np.array(manifest.criteria, dtype=object), heads)  # [M]

    @classmethod
    def of(cls, models: Sequence[RewardModel], blend: Blend, criteria: Sequence[str | None] | None = None) -> Self:
        """Make an ensemble that is not yet normalised. `criteria` names the criterion of each model."""
        members = sum(model.scoring.heads for model in models)
        names = list(criteria or [None] * len(models))
        manifest = Manifest(blend=blend, criteria=names, member_means=[0] * members, member_stds=[1] * members)
        return cls(models, manifest)

    def save_manifest(self, folder: Path) -> None:
        """Write the manifest. The caller puts model k in `member_folder(folder, k)`."""
        write_notes(folder, "ensemble", self.manifest.model_dump(mode="json"))

    def only(self, criterion: str) -> "Ensemble":
        """Return an ensemble of one criterion's members, each normalised as it is here."""
        manifest = self.manifest
        models = [model for model, name in zip(self.models, manifest.criteria, strict=True) if name == criterion]
        part = Ensemble.of(models, manifest.blend.model_copy(update={"criteria": {}}))
        kept = self._member_criteria == criterion
        part.manifest.member_means = np.array(manifest.member_means)[kept].tolist()
        part.manifest.member_stds = np.array(manifest.member_stds)[kept].tolist()
        return part

    def member_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> np.ndarray:
        """Return each member's raw score for each answer, as [M, N]."""
        return np.concatenate([model.member_scores(prompts, responses) for model in self.models])

    def raw_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """Return each answer's blended score, on the members' mean scale, so that gaps can be read as log-odds."""
        return self._blend(self.member_scores(prompts, responses)).tolist()

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """Return each answer's blended score, shifted and scaled as `normalise` set."""
        return [(score - self.manifest.mean) / self.manifest.std for score in self.raw_scores(prompts, responses)]

    def disagreement(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """Return, for each answer, the deviation of the members' normalised scores, averaged over the criteria.

        The list is empty if no criterion has more than one member.
        """
        if len(set(self._member_criteria)) == len(self._member_criteria):
            return []
        by_criterion = self._normalised_by_criterion(self.member_scores(prompts, responses))
        deviations = [scores.std(axis=0) for scores in by_criterion.values()]
        return np.mean(deviations, axis=0).tolist()

    def normalise(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> None:
        """Give each member, then each criterion, and then the blend, mean 0 and deviation 1 on these answers."""
        manifest = self.manifest
        raw = self.member_scores(prompts, responses)
        member_statistics = [mean_and_std(scores) for scores in raw.tolist()]
        manifest.member_means = [mean for mean, _ in member_statistics]
        manifest.member_stds = [std for _, std in member_statistics]

        manifest.levels = {}
        for name, scores in self._normalised_by_criterion(raw).items():
            if name:
                manifest.levels[name] = mean_and_std(combine(scores, manifest.blend).tolist())

        manifest.mean, manifest.std = mean_and_std(self._blend(raw).tolist())

    def _normalised_by_criterion(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        """Normalise [M, N] raw scores member by member, and return the rows of each criterion's members."""
        scores = ((raw.T - self.manifest.member_means) / self.manifest.member_stds).T
        return {name: scores[self._member_criteria == name] for name in dict.fromkeys(self._member_criteria)}

    def _blend(self, raw: np.ndarray) -> np.ndarray:
        """Reduce [M, N] raw scores to [N], on the members' mean scale."""
        blend = self.manifest.blend
        combined = {name: combine(scores, blend) for name, scores in self._normalised_by_criterion(raw).items()}
        for name, (mean, std) in self.manifest.levels.items():
            combined[name] = (combined[name] - mean) / std
        # Without criteria, all the members are in one group.
        blended = weigh(combined, blend) if blend.criteria else next(iter(combined.values()))
        return blended * np.mean(self.manifest.member_stds)


def member_folder(folder: Path, index: int) -> Path:
    """Return the folder of an ensemble's model, given its index from 0."""
    return folder / f"{MEMBER}{index + 1}"


def kind_of(folder: Path) -> Kind:
    """Return the kind of the reward model in a folder. One that was not trained here is "scalar"."""
    return read_notes(folder, "reward").get("kind", "scalar")


def load_reward(
    source: ModelSource,
    hardware: Hardware,
    label: str | None = None,
    text_format: TextFormat = "auto",
    max_length: int | None = None,
    *,
    sees_reasoning: bool = False,
) -> RewardModel | Ensemble:
    """Load a trained reward: an ensemble, a process model or a plain reward model, whichever the folder holds.

    The options are for a model that was not trained here, and so does not store them.
    """
    notes = read_notes(source.folder, "ensemble")
    if not notes:
        model_class = ProcessModel if kind_of(source.folder) == "process" else RewardModel
        return model_class.load(source, hardware, label, text_format, max_length, sees_reasoning=sees_reasoning)

    manifest = Manifest(**notes)
    models = []
    for index in range(len(manifest.criteria)):
        folder = member_folder(source.folder, index)
        member = ModelSource(f"{source.name}/{folder.name}", folder, source.identity)
        models.append(RewardModel.load(member, hardware, sees_reasoning=sees_reasoning))
    return Ensemble(models, manifest)
