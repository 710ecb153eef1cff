"""The test that ends a round."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from rlhf_core.atomic import atomic_path
from rlhf_core.console import say
from rlhf_core.data.records import prompt_text
from rlhf_core.evaluation.gold import Assessment, Examiner
from rlhf_core.evaluation.promotion import Usage, decide, draw_test_prompts
from rlhf_core.models.hardware import Hardware
from rlhf_pipeline.artifacts.ledger import Round
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import load_judge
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
    settings = {"gold": job.recipe.gold.model_dump(include={"prompts", "guards"}), "seed": job.recipe.seed}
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
    judge, original = load_judge(job, gold.judge, hardware, "gold"), load_policy(job, basis.original, hardware)
    examiner = Examiner(draw.prompts, judge, original, recipe.gold.guards, recipe.optimize.max_kl)
    before = _assess(job, examiner, "original", None, work)
    champion = before if basis.champion == basis.original else _assess(job, examiner, "champion", basis.champion, work)
    own = _assess(job, examiner, "candidate", candidate, work)
    against_original, against_champion = examiner.points(own, [before, champion], reporter)
    wins, over_champion = examiner.win_rate(against_original), examiner.win_rate(against_champion, draw.alpha)
    verdict = decide(over_champion, draw.alpha, examiner.failures(own, before), gold.failures)
    if unjudged := against_champion.count(None):
        note = f"{unjudged} of the prompts got no vote (skipped, unreadable, or equal answers), and count as ties."
        verdict = replace(verdict, reason=f"{verdict.reason} {note}")

    values = {"win_rate": wins.value, "win_rate_low": wins.low, "win_rate_high": wins.high, "kl": own.kl}
    values |= {"champion_win_rate": over_champion.value, "score": fmean(own.scores or [wins.value])}
    reporter.metrics({f"gold/test_{name}": value for name, value in (values | asdict(own.traits)).items()})
    columns: dict[str, Sequence[Any]] = {"prompt": [prompt_text(row.prompt) for row in draw.prompts]}
    for role, answers in (("original", before), ("champion", champion), ("candidate", own)):
        columns |= {role: answers.texts} | ({f"{role}_gold": answers.scores} if answers.scores else {})
    columns |= {"won_over_original": against_original, "won_over_champion": against_champion}
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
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


def _assess(job: Job, examiner: Examiner, role: str, ref: str | None, work: OpenStage) -> Assessment:
    """Saved, so that after a wait for labels the votes meet the very answers that they were given on."""
    path, form = work.folder / f"{role}-1.json", TypeAdapter(Assessment)
    if not path.exists():
        policy = load_policy(job, ref, examiner.original.hardware) if ref else examiner.original
        assessment = examiner.assess(policy, job.seed(f"test {role}"), work.reporter, role.capitalize())
        with atomic_path(path) as draft:
            draft.write_bytes(form.dump_json(assessment))
    return form.validate_json(path.read_bytes())


def _usage_fields(usage: Usage) -> dict[str, int]:
    return {"test_position": usage.position, "test_reuses": usage.reuses}
