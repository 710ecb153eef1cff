"""From a recipe's judges to scorers, with identities that need no model to be loaded."""

from collections.abc import Callable
from dataclasses import dataclass

from rlhf_core.hashing import digest
from rlhf_core.judges.base import Scorer
from rlhf_core.judges.function import load_function
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.settings import FunctionJudge, ModelJudge
from rlhf_core.models.hardware import Hardware
from rlhf_core.reward.model import RewardModel
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.registry import Registry


@dataclass(frozen=True)
class Judge:
    name: str
    identity: str
    load: Callable[[Hardware], Scorer]


def resolve_judge(registry: Registry, settings: ModelJudge | FunctionJudge, *, raw: bool = False) -> Judge:
    if isinstance(settings, FunctionJudge):
        function = load_function(settings.function)
        return Judge(function.name, function.identity, lambda hardware: function)
    source = resolve_model(registry, settings.model)
    options = settings.label, settings.format, settings.max_length
    identity = source.identity if options == (None, "auto", None) else f"{source.identity} ({digest(options)[:8]})"
    return Judge(source.name, identity, lambda hardware: ModelScorer(RewardModel.load(source, hardware, *options), raw))
