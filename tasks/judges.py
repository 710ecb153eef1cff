"""From a recipe's judges to scorers and comparers, with identities that need no model to be loaded."""

from dataclasses import dataclass
from uuid import uuid4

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
from rlhf_core.reward.ensemble import load_reward
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.workspace import Workspace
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


def proxy_settings(job: Job, reward: str | None) -> ModelJudge | FunctionJudge:
    """`reward` is None when the recipe's `reward.judge` is used directly."""
    settings = ModelJudge(model=reward) if reward else job.recipe.reward.judge
    assert settings is not None
    return settings


def load_scorer(
    registry: Registry, settings: ModelJudge | FunctionJudge, hardware: Hardware, *, raw: bool = False
) -> Scorer:
    if isinstance(settings, FunctionJudge):
        return load_function(settings.function)
    source = resolve_model(registry, settings.model)
    return ModelScorer(load_reward(source, hardware, settings.label, settings.format, settings.max_length), raw)


def load_judge(job: Job, judge: Judge, hardware: Hardware, purpose: str, reserve: int = 0) -> Scorer | Comparer:
    """`purpose` is `collect` or `gold`. `reserve` is how much of `max_calls` to leave for later in the round."""
    settings = judge.settings
    if isinstance(settings, HumanJudge):
        return People(LabelQueue(job.workspace.labels), Batch(job.name, job.round, purpose), settings)
    if not isinstance(settings, LLMJudge):
        return load_scorer(job.registry, settings, hardware)
    # Outside a round, the cap is for the one command.
    account = f"{job.folder_name} round {job.round or uuid4()}: {judge.identity}"
    return load_llm(job.workspace, settings, hardware, account, reserve, may_stop_early=purpose == "collect")


def load_llm(
    workspace: Workspace,
    settings: LLMJudge,
    hardware: Hardware,
    account: str,
    reserve: int = 0,
    *,
    may_stop_early: bool = False,
) -> LLMComparer:
    registry = Registry(workspace)
    local = None if settings.base_url else resolve_model(registry, settings.model)
    speaker = LocalModel(settings, local, hardware) if local else Endpoint(settings)
    limit = None if settings.max_calls is None else settings.max_calls - reserve
    budget = Budget(CallLog(workspace.judge_calls), account, limit)
    return LLMComparer(settings, _weights(registry, settings), speaker, budget, may_stop_early)
