"""From a recipe's judges to scorers and comparers, with identities that need no model to be loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.hashing import digest
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.checkers import Checker
from rlhf_core.judges.function import load_function
from rlhf_core.judges.implicit import ImplicitReward
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.calls import Budget, CallLog
from rlhf_core.judges.llm.critique import CritiqueScorer
from rlhf_core.judges.llm.endpoint import Endpoint
from rlhf_core.judges.llm.judge import LLMComparer, judge_identity
from rlhf_core.judges.llm.local import LocalModel
from rlhf_core.judges.loading import load_model_judge, load_model_scorer
from rlhf_core.judges.settings import (
    CheckerSettings,
    FunctionJudge,
    HumanJudge,
    ImplicitJudge,
    Labeller,
    LanguageModel,
    LLMJudge,
    Machine,
    ModelJudge,
    Scoring,
)
from rlhf_core.labelling.people import People
from rlhf_core.labelling.queue import Batch, LabelQueue
from rlhf_core.models.source import ModelSource
from rlhf_core.reward.ensemble import kind_of
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.references import Reference, is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.tasks.job import Job


@dataclass(frozen=True)
class Judge:
    settings: Labeller
    name: str
    identity: str
    gives_scores: bool = True

    @property
    def scores_freely(self) -> bool:
        """The others' verdicts cost money or somebody's time, or are no scores."""
        return self.gives_scores and not isinstance(self.settings, LanguageModel)


def identify(registry: Registry, settings: Labeller) -> Judge:
    if isinstance(settings, HumanJudge):
        return Judge(settings, "people", "people", False)  # a reworded rubric does not discard their votes
    if isinstance(settings, FunctionJudge):
        function = load_function(settings.function)
        return Judge(settings, function.name, function.identity)
    if isinstance(settings, CheckerSettings):
        return Judge(settings, f"the {settings.kind} checker", f"{settings.kind}@{digest(settings.model_dump())[:16]}")
    if isinstance(settings, LanguageModel):
        return Judge(settings, settings.model, language_identity(registry, settings), settings.kind != "llm")
    source = resolve_model(registry, settings.model)
    if isinstance(settings, ImplicitJudge):
        reference, beta = _trained_against(registry, settings)
        identity = f"{source.identity} (implicit, {digest(reference.identity, beta)[:8]})"
        return Judge(settings, f"the implicit reward of {source.name}", identity)
    options = settings.label, settings.format, settings.max_length
    identity = source.identity if options == (None, "auto", None) else f"{source.identity} ({digest(options)[:8]})"
    return Judge(settings, source.name, identity, kind_of(source.folder) != "pairwise")


def language_identity(registry: Registry, settings: LanguageModel) -> str:
    return judge_identity(settings, _weights(registry, settings)) + " scoring" * (
        getattr(settings, "kind", "") == "critique"
    )


def _weights(registry: Registry, settings: LanguageModel) -> str:
    if settings.base_url:
        return f"{settings.model} at {settings.base_url}"
    return resolve_model(registry, settings.model).identity


def _trained_against(registry: Registry, settings: ImplicitJudge) -> tuple[ModelSource, float]:
    """The reference and β: as given, else from a DPO policy's lineage."""
    reference, beta = settings.reference, settings.beta
    origin = registry.get(settings.model).origin if is_reference(settings.model) else None
    if origin and (own := origin.settings.get("optimize")) and own["algorithm"] == "dpo":
        reference = reference or origin.inputs[own["kl"]["reference"]]
        beta = beta or own["dpo"]["beta"]
    if reference is None:
        raise InputError(
            f"{settings.model} has no trained scoring head, and was not trained here by DPO. To score by its "
            "log-ratio to another model, give the judge in YAML: `{kind: implicit, model: …, reference: …}`."
        )
    return resolve_model(registry, reference), beta or 0.1


def proxy_settings(job: Job, reward: str | None) -> Scoring:
    """`reward` is a reward model, a DPO policy, or None when the recipe's `reward.judge` is used directly."""
    if reward is None:
        assert job.recipe.reward.judge is not None
        return job.recipe.reward.judge
    return ImplicitJudge(model=reward) if Reference.parse(reward).kind == "policy" else ModelJudge(model=reward)


def model_loader(registry: Registry, settings: ModelJudge) -> Callable[[Hardware], Scorer]:
    """For another process, which does not ask the registry."""
    return partial(load_model_scorer, resolve_model(registry, settings.model), settings)


def load_machine(
    registry: Registry, settings: Machine, hardware: Hardware, *, raw: bool = False, account: str | None = None
) -> Scorer | Comparer:
    """With no `account`, a language model's `max_calls` is for this one use."""
    if isinstance(settings, FunctionJudge):
        return load_function(settings.function)
    if isinstance(settings, CheckerSettings):
        return Checker(settings)
    if isinstance(settings, LanguageModel):
        asker = load_asker(registry, settings, hardware, account or str(uuid4()))
        return LLMComparer(settings, asker) if isinstance(settings, LLMJudge) else CritiqueScorer(settings, asker)
    source = resolve_model(registry, settings.model)
    if isinstance(settings, ImplicitJudge):
        return ImplicitReward.load(source, *_trained_against(registry, settings), hardware)
    return load_model_judge(source, settings, hardware, raw=raw)


def load_scorer(
    registry: Registry, settings: Machine, hardware: Hardware, *, raw: bool = False, account: str | None = None
) -> Scorer:
    if not (judge := identify(registry, settings)).gives_scores:
        raise InputError(
            f"{judge.name} compares answers, and a score for each is needed here. Use a judge that scores."
        )
    loaded = load_machine(registry, settings, hardware, raw=raw, account=account)
    assert isinstance(loaded, Scorer)
    return loaded


def load_judge(job: Job, judge: Judge, hardware: Hardware, purpose: str, reserve: int = 0) -> Scorer | Comparer:
    """`purpose` is `collect` or `gold`. `reserve` is how much of `max_calls` to leave for later in the round."""
    settings, account = judge.settings, account_of(job, judge.identity)
    if isinstance(settings, HumanJudge):
        return People(LabelQueue(job.workspace.labels), Batch(job.name, job.round, purpose), settings)
    if isinstance(settings, LLMJudge):
        asker = load_asker(job.registry, settings, hardware, account, reserve, may_stop_early=purpose == "collect")
        return LLMComparer(settings, asker)
    return load_machine(job.registry, settings, hardware, account=account)


def job_scorer(job: Job, settings: Scoring, hardware: Hardware) -> Scorer:
    return load_scorer(
        job.registry, settings, hardware, account=account_of(job, identify(job.registry, settings).identity)
    )


def account_of(job: Job, identity: str) -> str:
    """What `max_calls` caps: a round or, outside one, the command."""
    return f"{job.folder_name} round {job.round or uuid4()}: {identity}"


def load_asker(
    registry: Registry,
    settings: LanguageModel,
    hardware: Hardware,
    account: str,
    reserve: int = 0,
    *,
    may_stop_early: bool = False,
) -> Asker:
    local = None if settings.base_url else resolve_model(registry, settings.model)
    speaker = LocalModel(settings, local, hardware) if local else Endpoint(settings)
    limit = None if settings.max_calls is None else settings.max_calls - reserve
    budget = Budget(CallLog(registry.workspace.judge_calls), account, limit)
    return Asker(settings, _weights(registry, settings), speaker, budget, may_stop_early)
