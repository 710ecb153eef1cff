"""Several reward models, or heads, that act as one reward (Coste et al. 2023).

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
from rlhf_core.models.source import MEMBER, ModelSource, read_notes, write_notes
from rlhf_core.reward.model import RewardModel, level_and_scale
from rlhf_core.reward.process import ProcessModel
from rlhf_core.reward.settings import Blend, Kind


class Manifest(BaseModel):
    """Stored beside the members' folders."""

    blend: Blend
    criteria: list[str | None]  # of each model
    member_means: list[float]  # of each head of each model
    member_stds: list[float]
    levels: dict[str, tuple[float, float]] = {}  # of each criterion's combined members, which `min` and others shift
    mean: float = 0.0  # of the blend, in the units of `raw_scores`
    std: float = 1.0


def combine(scores: np.ndarray, blend: Blend) -> np.ndarray:
    """[M, N] normalised scores of one criterion, as [N]."""
    if blend.combine == "min":
        return scores.min(0)
    doubt = {"mean": 0.0, "mean-std": scores.std(0), "mean-variance": scores.var(0)}[blend.combine]
    return scores.mean(0) - blend.uncertainty_weight * doubt


def weigh(scores: dict[str, np.ndarray], blend: Blend) -> np.ndarray:
    """The criteria's weighted mean. An answer below a floor gets at most that criterion's score, less a penalty."""
    weights = [criterion.weight for criterion in blend.criteria.values()]
    reward = np.average([scores[name] for name in blend.criteria], 0, weights)
    for name, criterion in blend.criteria.items():
        if criterion.floor is not None:
            held_down = np.minimum(reward, scores[name]) - criterion.penalty
            reward = np.where(scores[name] < criterion.floor, held_down, reward)
    return reward


class Ensemble:
    def __init__(self, models: Sequence[RewardModel], manifest: Manifest) -> None:
        self.models, self.manifest = list(models), manifest
        heads = [model.scoring.heads for model in models]
        self._criteria = np.repeat(np.array(manifest.criteria, dtype=object), heads)

    @classmethod
    def of(cls, models: Sequence[RewardModel], blend: Blend, criteria: Sequence[str | None] | None = None) -> Self:
        """Not yet normalised."""
        count, names = sum(model.scoring.heads for model in models), list(criteria or [None] * len(models))
        return cls(models, Manifest(blend=blend, criteria=names, member_means=[0] * count, member_stds=[1] * count))

    def describe(self, folder: Path) -> None:
        """Write the manifest. The caller puts model k in `member_folder(folder, k)`."""
        write_notes(folder, "ensemble", self.manifest.model_dump(mode="json"))

    def only(self, criterion: str) -> "Ensemble":
        """The members of one criterion."""
        own, kept = self.manifest, self._criteria == criterion
        models = [model for model, name in zip(self.models, own.criteria, strict=True) if name == criterion]
        part = Ensemble.of(models, own.blend.model_copy(update={"criteria": {}}))
        part.manifest.member_means = np.array(own.member_means)[kept].tolist()
        part.manifest.member_stds = np.array(own.member_stds)[kept].tolist()
        return part

    def member_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> np.ndarray:
        """[M, N], raw."""
        return np.concatenate([model.member_scores(prompts, responses) for model in self.models])

    def raw_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """The blend, on the members' mean scale, so that its gaps can be read as log-odds."""
        return self._blended(self.member_scores(prompts, responses)).tolist()

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        return [(score - self.manifest.mean) / self.manifest.std for score in self.raw_scores(prompts, responses)]

    def disagreement(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """The deviation of the normalised scores within a criterion. Empty if each criterion has one member."""
        if len(set(self._criteria)) == len(self._criteria):
            return []
        groups = self._by_criterion(self.member_scores(prompts, responses))
        return np.mean([scores.std(0) for scores in groups.values()], 0).tolist()

    def normalise(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> None:
        """Give each member, each criterion, and then the blend, mean 0 and deviation 1 on these answers."""
        own, scores = self.manifest, self.member_scores(prompts, responses)
        own.member_means, own.member_stds = map(list, zip(*map(level_and_scale, scores.tolist()), strict=True))
        groups = self._by_criterion(scores).items()
        own.levels = {name: level_and_scale(combine(each, own.blend).tolist()) for name, each in groups if name}
        own.mean, own.std = level_and_scale(self._blended(scores).tolist())

    def _by_criterion(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        scores = ((raw.T - self.manifest.member_means) / self.manifest.member_stds).T
        return {name: scores[self._criteria == name] for name in dict.fromkeys(self._criteria)}

    def _blended(self, raw: np.ndarray) -> np.ndarray:
        blend = self.manifest.blend
        scores = {name: combine(own, blend) for name, own in self._by_criterion(raw).items()}
        scores |= {name: (scores[name] - mean) / std for name, (mean, std) in self.manifest.levels.items()}
        blended = weigh(scores, blend) if blend.criteria else next(iter(scores.values()))
        return blended * np.mean(self.manifest.member_stds)


def member_folder(folder: Path, index: int) -> Path:
    return folder / f"{MEMBER}{index + 1}"


def kind_of(folder: Path) -> Kind:
    return read_notes(folder, "reward").get("kind", "scalar")


def load_reward(
    source: ModelSource,
    hardware: Hardware,
    label: str | None = None,
    text_format: TextFormat = "auto",
    max_length: int | None = None,
) -> RewardModel | Ensemble:
    """The arguments are for a model that does not carry its own."""
    if not (notes := read_notes(source.folder, "ensemble")):
        return (ProcessModel if kind_of(source.folder) == "process" else RewardModel).load(
            source, hardware, label, text_format, max_length
        )
    manifest = Manifest(**notes)
    folders = [member_folder(source.folder, index) for index in range(len(manifest.criteria))]
    members = [ModelSource(f"{source.name}/{folder.name}", folder, source.identity) for folder in folders]
    return Ensemble([RewardModel.load(member, hardware) for member in members], manifest)
