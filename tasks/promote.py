"""The test that ends a round."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

from rlhf_core.console import say
from rlhf_core.data.records import prompt_text
from rlhf_core.evaluation.gold import Examiner
from rlhf_core.evaluation.promotion import Usage, decide, draw_test_prompts
from rlhf_core.models.hardware import Hardware
from rlhf_pipeline.artifacts.ledger import Round
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.policies import load_policy
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task

SAMPLES = 4


@stage_task
def judge_candidate(job: Job, basis: Basis, candidate: str, holdout: str | None) -> dict[str, Any]:
    """The fields that finish the round in the ledger."""
    last = next(reversed(job.ledger.finished()), Round(round=0))
    usage, gold = Usage(last.test_position, last.test_reuses), resolve_gold(job, holdout)
    if gold is None:
        reason = "Nothing independent of the reward can judge it. Give `gold.judge`."
        kl = job.registry.get(candidate).origin.details["kl"]
        return {"outcome": "no_gold", "reason": reason, "kl": kl} | _usage_fields(usage)
    settings = job.recipe.model_dump(mode="json", include={"gold", "seed"})
    inputs = {"candidate": candidate, "champion": basis.champion, "original": basis.original, "prompts": basis.prompts}
    stage = Stage(job, "test", settings, inputs | {"gold": gold.judge.identity})
    if (run := stage.reusable_run()) and (result := run.result()):
        say("Test: unchanged")
        return result["round"]
    with stage.open() as work:
        result = _test(job, basis, candidate, gold, usage, work)
        work.run.store_result(result)
    return result["round"]


def _test(job: Job, basis: Basis, candidate: str, gold: Gold, usage: Usage, work: OpenStage) -> dict[str, Any]:
    recipe, hardware, reporter = job.recipe, Hardware(job.recipe.hardware), work.reporter
    draw = draw_test_prompts(load_split(job.registry, basis.prompts), recipe.gold.prompts, usage)
    original = load_policy(job, basis.original, hardware)
    examiner = Examiner(draw.prompts, gold.judge.load(hardware), original, recipe.gold.guards, recipe.optimize.max_kl)
    before = champion = examiner.assess(original, job.seed("test original"), reporter, "Original")
    if basis.champion != basis.original:
        reigning = load_policy(job, basis.champion, hardware)
        champion = examiner.assess(reigning, job.seed("test champion"), reporter, "Champion")
    own = examiner.assess(load_policy(job, candidate, hardware), job.seed("test candidate"), reporter, "Candidate")
    wins, over_champion = examiner.win_rate(own, before), examiner.win_rate(own, champion, draw.alpha)
    verdict = decide(over_champion, draw.alpha, examiner.failures(own, before), gold.failures)

    values = {"win_rate": wins.value, "win_rate_low": wins.low, "win_rate_high": wins.high, "kl": own.kl}
    values |= {"champion_win_rate": over_champion.value, "score": fmean(own.scores), **asdict(own.traits)}
    reporter.metrics({f"gold/test_{name}": value for name, value in values.items()})
    rows = [
        {"prompt": prompt_text(row.prompt), "original": before.texts[i], "champion": champion.texts[i]}
        | {"candidate": own.texts[i], "original_gold": before.scores[i], "champion_gold": champion.scores[i]}
        | {"candidate_gold": own.scores[i]}
        for i, row in enumerate(draw.prompts)
    ]
    reporter.table("gold/test", rows)
    fields = {
        **asdict(verdict),
        **_usage_fields(draw.usage),
        "promoted": verdict.outcome == "promoted",
        "win_rate": wins.value,
        "win_rate_interval": [wins.low, wins.high],
        "champion_win_rate": over_champion.value,
        "test_prompts": wins.count,
        "kl": own.kl,
        "gold": gold.description,
        "test_run_id": work.run.id,
    }
    return {"round": fields, "samples": rows[:: -(-len(rows) // SAMPLES)]}


def _usage_fields(usage: Usage) -> dict[str, int]:
    return {"test_position": usage.position, "test_reuses": usage.reuses}
