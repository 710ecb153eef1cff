"""Sharing an `llm` judge's `max_calls` between collection and gold, so that a round can always finish."""

from dataclasses import dataclass

from rlhf_core.errors import InputError
from rlhf_core.judges.llm.calls import Budget, CallLog
from rlhf_core.judges.llm.judge import calls_for
from rlhf_core.judges.settings import CritiqueJudge, LLMJudge
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import Judge, account_of, identify
from rlhf_pipeline.tasks.prompts import load_split


@dataclass(frozen=True)
class Allowance:
    prompts: int  # that collection can afford
    reserve: int  # calls kept for gold


def allowance(job: Job, basis: Basis) -> Allowance:
    collect, gold, reserve = job.recipe.collect, job.recipe.gold_judge, 0
    if isinstance(gold, LLMJudge):
        reserve = _gold_calls(job, basis, gold)
        if gold.max_calls is not None and reserve > gold.max_calls:
            raise InputError(
                f"Gold may take {reserve:,} calls in this round, and `max_calls` is {gold.max_calls:,}. Raise that, "
                "lower `gold.prompts`, raise `gold.every`, or give another `gold.judge`."
            )
    if collect is None or not isinstance(collect.judge, LLMJudge) or collect.judge.max_calls is None:
        return Allowance(collect.prompts if collect else 0, 0)
    same = isinstance(gold, LLMJudge) and len({identify(job.registry, j).identity for j in (gold, collect.judge)}) == 1
    reserve, each = reserve * same, calls_for(collect.judge, collect.responses)
    if (affordable := (collect.judge.max_calls - reserve) // each) < 1:
        raise InputError(f"`max_calls` buys no vote: a prompt takes {each} calls, and gold {reserve:,}. Raise it.")
    return Allowance(min(collect.prompts, affordable), reserve)


def affordable_test_prompts(job: Job, basis: Basis, gold: Judge) -> int | None:
    """How many the rest of the round's `max_calls` pays for. None if gold has no such limit."""
    settings = gold.settings
    if not isinstance(settings, LLMJudge | CritiqueJudge) or settings.max_calls is None:
        return None
    rivals = len({basis.original, basis.champion})
    each = rivals * calls_for(settings, 2) if isinstance(settings, LLMJudge) else (rivals + 1) * settings.samples
    budget = Budget(CallLog(job.workspace.judge_calls), account_of(job, gold.identity), settings.max_calls)
    return int(settings.max_calls - budget.spent) // each


def _gold_calls(job: Job, basis: Basis, judge: LLMJudge) -> int:
    """At most, up to the test's first look: training may stop early, and equal answers are not sent."""
    recipe, split = job.recipe, load_split(job.registry, basis.prompts)
    evaluations = -(-recipe.optimize.steps // recipe.gold.every) + (basis.start != basis.original)
    validation = min(len(split.pool("validation")), recipe.gold.validation_prompts or recipe.gold.prompts)
    tested = min(len(split.pool("test")), recipe.gold.prompts) * len({basis.original, basis.champion})
    return (evaluations * validation + tested) * calls_for(judge, 2)
