"""From a judge's settings to its identity, or to a loaded scorer or comparer, whatever its kind."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Comparer, Scorer, answers_only
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.judges.user.plugin import PluginKind
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.plugins import PluginRegistry

JUDGES = PluginRegistry(
    "judge",
    {
        "model": "rlhf_core.judges.model_kinds:ModelKind",
        "holdout": "rlhf_core.judges.model_kinds:HoldoutKind",
        "implicit": "rlhf_core.judges.implicit:ImplicitKind",
        "function": "rlhf_core.judges.user.function:FunctionKind",
        "environment": "rlhf_core.judges.own_reward:EnvironmentKind",
        "math": "rlhf_core.judges.checkers:CheckerKind",
        "regex": "rlhf_core.judges.checkers:CheckerKind",
        "json": "rlhf_core.judges.checkers:CheckerKind",
        "llm": "rlhf_core.judges.llm.kinds:LLMKind",
        "critique": "rlhf_core.judges.llm.kinds:CritiqueKind",
        "rubric": "rlhf_core.judges.llm.kinds:RubricKind",
        "sum": "rlhf_core.judges.weighted_sum:SumKind",
        "human": "rlhf_core.labelling.people:HumanKind",
    },
)


def identify_judge(settings: JudgeSettings, catalog: ModelCatalog) -> Judge:
    """The judge's name and identity. Its files are found, and no weights are loaded."""
    judge = _kind(settings).identify(catalog)
    if settings.sees_reasoning:
        return replace(judge, identity=f"{judge.identity} (with reasoning)")
    return judge


def check_judge(settings: JudgeSettings, rows: Sequence[PromptRow]) -> None:
    """Raise InputError if the user's code does not import, or if a prompt lacks what a checker reads from it."""
    _kind(settings).check(rows)


def try_judge(settings: JudgeSettings, context: JudgeContext) -> None:
    """Make one trial call to a hosted judge, and raise if it can never answer."""
    _kind(settings).try_once(context)


def load_judge(settings: JudgeSettings, context: JudgeContext) -> Scorer | Comparer:
    """Load a judge, which may score or only compare."""
    kind = _kind(settings)
    judge = kind.load(context)
    return judge if kind.shows_reasoning() else answers_only(judge)


def load_scorer(settings: JudgeSettings, context: JudgeContext) -> Scorer:
    """Load a judge that gives a score to each answer. Raises InputError, before loading, if it only compares."""
    judge = identify_judge(settings, context.catalog)
    if not judge.gives_scores:
        raise InputError(
            f"{judge.name} compares answers, and a score for each is needed here. Use a judge that scores."
        )
    scorer = load_judge(settings, context)
    assert isinstance(scorer, Scorer)
    return scorer


def worker_loader(settings: JudgeSettings, catalog: ModelCatalog) -> Callable[[Hardware], Scorer] | None:
    """A picklable function by which each training process loads its own copy of a reward model or classifier.

    None for any other judge: that stays in the launching process, and the others call it there.
    """
    return _kind(settings).worker_loader(catalog)


def _kind(settings: Any) -> JudgeKind[Any]:
    """The implementation that `settings.kind` names. A class that only scores or compares is wrapped to be one."""
    named_class = JUDGES.load(settings.kind).value
    if issubclass(named_class, JudgeKind):
        return named_class(settings)
    return PluginKind(settings)
