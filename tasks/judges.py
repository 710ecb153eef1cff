"""From a recipe's judges to scorers and comparers, with identities that need no model to be loaded."""

from dataclasses import dataclass

from rlhf_core.hashing import digest
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.function import load_function
from rlhf_core.judges.llm.calls import Budget, CallLog
from rlhf_core.judges.llm.endpoint import Endpoint
from rlhf_core.judges.llm.judge import LLMComparer, judge_identity
from rlhf_core.judges.llm.local import LocalModel
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.people import People
from rlhf_core.judges.queue import Batch, LabelQueue
from rlhf_core.judges.settings import FunctionJudge, HumanJudge, Labeller, LLMJudge, ModelJudge
from rlhf_core.models.hardware import Hardware
from rlhf_core.reward.model import RewardModel
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.tasks.job import Job


@dataclass(frozen=True)
class Judge:
    settings: Labeller
    name: str
    identity: str


def identify(registry: Registry, settings: Labeller) -> Judge:
    if isinstance(settings, HumanJudge):
        return Judge(settings, "people", "people")  # a reworded rubric does not discard their votes
    if isinstance(settings, FunctionJudge):
        function = load_function(settings.function)
        return Judge(settings, function.name, function.identity)
    if isinstance(settings, LLMJudge):
        return Judge(settings, settings.model, judge_identity(settings, _weights(registry, settings)))
    source, options = resolve_model(registry, settings.model), (settings.label, settings.format, settings.max_length)
    identity = source.identity if options == (None, "auto", None) else f"{source.identity} ({digest(options)[:8]})"
    return Judge(settings, source.name, identity)


def _weights(registry: Registry, settings: LLMJudge) -> str:
    if settings.base_url:
        return f"{settings.model} at {settings.base_url}"
    return resolve_model(registry, settings.model).identity


def load_scorer(
    registry: Registry, settings: ModelJudge | FunctionJudge, hardware: Hardware, *, raw: bool = False
) -> Scorer:
    if isinstance(settings, FunctionJudge):
        return load_function(settings.function)
    source = resolve_model(registry, settings.model)
    return ModelScorer(RewardModel.load(source, hardware, settings.label, settings.format, settings.max_length), raw)


def load_judge(job: Job, judge: Judge, hardware: Hardware, purpose: str, reserve: int = 0) -> Scorer | Comparer:
    """`purpose` is `collect` or `gold`. `reserve` is how much of `max_calls` to leave for later in the round."""
    settings = judge.settings
    if isinstance(settings, HumanJudge):
        return People(LabelQueue(job.workspace.labels), Batch(job.name, job.round, purpose), settings)
    if not isinstance(settings, LLMJudge):
        return load_scorer(job.registry, settings, hardware)
    local = None if settings.base_url else resolve_model(job.registry, settings.model)
    speaker = LocalModel(settings, local, hardware) if local else Endpoint(settings)
    limit = None if settings.max_calls is None else settings.max_calls - reserve
    budget = Budget(CallLog(job.workspace.judge_calls), f"{job.name} round {job.round}: {judge.identity}", limit)
    return LLMComparer(settings, _weights(job.registry, settings), speaker, budget, purpose == "collect")
