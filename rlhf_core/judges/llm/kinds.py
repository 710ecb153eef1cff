"""Identifying and loading whatever asks a language model: `kind: llm`, `critique` and `rubric`, and the reviser."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from rlhf_core.data.records import PromptRow
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.llm.asking import Asker, Backend
from rlhf_core.judges.llm.calls import Budget, CallLog
from rlhf_core.judges.llm.critique import CritiqueScorer
from rlhf_core.judges.llm.judge import LLMComparer, judge_identity
from rlhf_core.judges.llm.local import LocalBackend
from rlhf_core.judges.llm.questions import comparing_question, critique_question, rubric_question, scoring_question
from rlhf_core.judges.llm.rubric import RubricScorer, criteria_for
from rlhf_core.judges.llm_settings import CritiqueJudge, LanguageModel, LLMJudge, ReviseSettings, RubricJudge
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import digest

TRIAL_PROMPT = "What is the capital of France?"


class LLMKind(JudgeKind[LLMJudge]):
    """`kind: llm`. Its identity is that of the model, with a hash of the settings that change its replies."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        identity = llm_identity(self.settings, catalog)
        return Judge(self.settings, self.settings.model, identity, gives_scores=False)

    def load(self, context: JudgeContext) -> LLMComparer:
        asker = load_asker(self.settings, context, reserve=context.reserve, may_stop_early=context.may_stop_early)
        return LLMComparer(self.settings, asker)

    def try_once(self, context: JudgeContext) -> None:
        _make_trial_call(self.settings, context, comparing_question(self.settings, TRIAL_PROMPT, "Paris.", "Rome."))


class CritiqueKind(JudgeKind[CritiqueJudge]):
    """`kind: critique`. Its identity ends in "scoring", to differ from an `llm` judge with the same settings."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        identity = f"{llm_identity(self.settings, catalog)} scoring"
        return Judge(self.settings, self.settings.model, identity)

    def load(self, context: JudgeContext) -> CritiqueScorer:
        return CritiqueScorer(self.settings, load_asker(self.settings, context))

    def try_once(self, context: JudgeContext) -> None:
        _make_trial_call(self.settings, context, scoring_question(self.settings, TRIAL_PROMPT, "Paris."))


class RubricKind(JudgeKind[RubricJudge]):
    """`kind: rubric`. Its identity ends in a hash of its criteria."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        rubric = digest(self.settings.model_dump(include={"criteria", "column"}))[:8]
        return Judge(self.settings, self.settings.model, f"{llm_identity(self.settings, catalog)} rubric {rubric}")

    def load(self, context: JudgeContext) -> RubricScorer:
        return RubricScorer(self.settings, load_asker(self.settings, context))

    def check(self, rows: Sequence[PromptRow]) -> None:
        for row in rows:
            criteria_for(self.settings, row)

    def try_once(self, context: JudgeContext) -> None:
        _make_trial_call(self.settings, context, rubric_question(["It is correct."], TRIAL_PROMPT, "Paris."))


def try_reviser(settings: ReviseSettings, context: JudgeContext) -> None:
    """Make one trial call to a hosted reviser, and raise if it can never answer."""
    _make_trial_call(settings, context, critique_question(settings.principles[0], TRIAL_PROMPT, "Paris."))


def calls_spent(context: JudgeContext) -> float:
    """The calls to a language model that have been charged to the context's account so far."""
    if context.account is None:
        return 0.0
    return Budget(_call_log(context), context.account, limit=None).spent


def _make_trial_call(settings: LanguageModel, context: JudgeContext, question: str) -> None:
    """Ask a hosted model one question, unless this round already has. A model in this process is not tried."""
    if not settings.base_url:
        return
    asker = load_asker(settings, context, may_stop_early=True)
    call = asker.call(question, sample=context.round)
    if asker.ask([call]).by_key.get(call.key) == "":
        say(
            f"Warning: the reply of {settings.model} to a trial question was empty or cut off. If it is a reasoning "
            f"model, its thinking counts towards `max_tokens`: raise that."
        )


def llm_identity(settings: LanguageModel, catalog: ModelCatalog) -> str:
    """The model's identity, with a hash of the settings that change its replies."""
    return judge_identity(settings, _model_identity(settings, catalog))


def _model_identity(settings: LanguageModel, catalog: ModelCatalog) -> str:
    """The identity of a local model's weights, or a served model's name and address."""
    if settings.base_url:
        return f"{settings.model} at {settings.base_url}"
    return catalog.resolve(settings.model).identity


def load_asker(
    settings: LanguageModel, context: JudgeContext, *, reserve: int = 0, may_stop_early: bool = False
) -> Asker:
    """Connect to the model or load it, with a budget of `max_calls` less `reserve`."""
    backend: Backend
    if settings.base_url:
        from rlhf_core.judges.llm.endpoint import Endpoint  # which imports `openai`, and that is slow

        backend = Endpoint(settings)
    else:
        backend = LocalBackend(settings, context.catalog.resolve(settings.model), context.hardware)
    limit = None if settings.max_calls is None else settings.max_calls - reserve
    budget = Budget(_call_log(context), context.account or str(uuid4()), limit)
    return Asker(settings, _model_identity(settings, context.catalog), backend, budget, may_stop_early)


def _call_log(context: JudgeContext) -> CallLog:
    return CallLog(context.call_log or Path(_process_folder().name) / "judge-calls.db")


@cache
def _process_folder() -> TemporaryDirectory[str]:
    """A folder that is removed when this process ends."""
    return TemporaryDirectory(prefix="rlhf-judge-")
