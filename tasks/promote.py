"""The test that ends a round."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from rlhf_core.console import say
from rlhf_core.data.records import prompt_text
from rlhf_core.data.splits import SplitPrompt
from rlhf_core.evaluation.gold import Assessment
from rlhf_core.evaluation.promotion import Usage, decide, draw_test_prompts
from rlhf_pipeline.tasks.contest import enter, guard_inputs, open_contest
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import proxy_settings
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task

SAMPLES = 4


@stage_task
def judge_candidate(job: Job, basis: Basis, candidate: str, reward: str | None, holdout: str | None) -> dict[str, Any]:
    """The fields that finish the round in the ledger."""
    usage, gold = Usage(*job.ledger.test_prompts_used()), resolve_gold(job, holdout)
    if gold is None:
        reason = "Nothing independent of the reward can judge it. Give `gold.judge`."
        kl = job.registry.get(candidate).origin.details["kl"]
        return {"outcome": "no_gold", "reason": reason, "kl": kl} | _usage_fields(usage)
    own = job.recipe.gold.model_dump(mode="json", include={"prompts", "guards", "suites", "retention"})
    inputs = {"candidate": candidate, "champion": basis.champion, "original": basis.original, "prompts": basis.prompts}
    inputs |= {"gold": gold.judge.identity} | guard_inputs(job.registry, job.recipe)
    stage = Stage(job, "test", {"gold": own, "seed": job.recipe.seed, "used": _usage_fields(usage)}, inputs)
    if (run := stage.reusable_run()) and (result := run.result()):
        say("Test: unchanged")
        return result["round"]
    with stage.open() as work:
        result = _test(job, basis, candidate, reward, gold, usage, work)
        work.run.store_result(result)
    return result["round"]


def _test(
    job: Job, basis: Basis, candidate: str, reward: str | None, gold: Gold, usage: Usage, work: OpenStage
) -> dict[str, Any]:
    split, reporter = load_split(job.registry, basis.prompts), work.reporter
    draw = draw_test_prompts(split, job.recipe.gold.prompts, usage)
    proxy = proxy_settings(job, reward) if job.recipe.optimize.needs_reward else None
    contest = open_contest(job, split, draw.prompts, gold.judge, proxy, basis.original)
    entries = {basis.original: enter(job, contest, "original", None, work)}
    if basis.champion != basis.original:
        entries[basis.champion] = enter(job, contest, "champion", basis.champion, work)
    entries[candidate] = enter(job, contest, "candidate", candidate, work)
    before, champion, own = (entries[ref].answers for ref in (basis.original, basis.champion, candidate))
    against_original, against_champion = contest.examiner.points(own, [before, champion], reporter)
    won = {(candidate, basis.original): against_original, (candidate, basis.champion): against_champion}
    evidence = contest.evidence(entries, won)
    wins, controlled = evidence.matches[0].win_rate, evidence.matches[0].length_controlled
    over_champion = contest.examiner.win_rate(against_champion, draw.alpha)
    verdict = decide(over_champion, draw.alpha, evidence.entrants[-1].failures, gold.failures)
    if unjudged := against_champion.count(None):
        note = f"{unjudged} of the prompts got no vote (skipped, unreadable, or equal answers), and count as ties."
        verdict = replace(verdict, reason=f"{verdict.reason} {note}")

    values = {"win_rate": wins.value, "win_rate_low": wins.low, "win_rate_high": wins.high, "kl": own.kl}
    values |= {"champion_win_rate": over_champion.value, "score": fmean(own.scores or [wins.value])}
    values |= ({"length_controlled_win_rate": controlled.value} if controlled else {}) | asdict(own.traits)
    values |= {f"suite/{name}": score for name, score in entries[candidate].suites.items()}
    values |= {"perplexity": perplexity} if (perplexity := entries[candidate].perplexity) else {}
    reporter.metrics({f"gold/test_{name}": value for name, value in values.items()})
    answers = {"original": before, "champion": champion, "candidate": own}
    rows = _rows(draw.prompts, answers, won_over_original=against_original, won_over_champion=against_champion)
    reporter.table("gold/test", rows)
    fields = {
        **asdict(verdict),
        **_usage_fields(draw.usage),
        "promoted": verdict.outcome == "promoted",
        "win_rate": wins.value,
        "win_rate_interval": [wins.low, wins.high],
        "length_controlled_win_rate": controlled.value if controlled else None,
        "champion_win_rate": over_champion.value,
        "test_prompts": wins.count,
        "kl": own.kl,
        "gold": gold.description,
        "test_run_id": work.run.id,
    }
    return {"round": fields, "samples": rows[:: -(-len(rows) // SAMPLES)], "evidence": evidence.model_dump(mode="json")}


def _rows(
    prompts: Sequence[SplitPrompt], answers: dict[str, Assessment], **others: Sequence[Any]
) -> list[dict[str, Any]]:
    columns: dict[str, Sequence[Any]] = {"prompt": [prompt_text(row.prompt) for row in prompts]}
    for role, own in answers.items():
        columns |= {role: own.texts} | ({f"{role}_gold": own.scores} if own.scores else {})
    columns |= others
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _usage_fields(usage: Usage) -> dict[str, int]:
    return {"test_position": usage.position, "test_reuses": usage.reuses}
