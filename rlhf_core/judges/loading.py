"""A `model` judge, of whichever kind its folder says that it is."""

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.pairwise import PairwiseComparer
from rlhf_core.judges.settings import ModelJudge
from rlhf_core.models.source import ModelSource
from rlhf_core.reward.ensemble import kind_of, load_reward
from rlhf_core.reward.model import RewardModel


def load_model_scorer(source: ModelSource, settings: ModelJudge, hardware: Hardware, *, raw: bool = False) -> Scorer:
    return ModelScorer(load_reward(source, hardware, settings.label, settings.format, settings.max_length), raw)


def load_model_judge(source: ModelSource, settings: ModelJudge, hardware: Hardware, *, raw: bool) -> Scorer | Comparer:
    if kind_of(source.folder) == "pairwise":
        return PairwiseComparer(RewardModel.load(source, hardware))
    return load_model_scorer(source, settings, hardware, raw=raw)
