"""Policies judged side by side, outside any round."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

from rlhf_core.data.splits import across_families
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.evaluation.head_to_head import fit_ratings
from rlhf_core.evaluation.policy_evidence import Match, PolicyEvidence
from rlhf_core.evaluation.promotion import level_of, position_after
from rlhf_core.evaluation.sign_test import sign_test
from rlhf_core.judges.settings import HoldoutJudge, HumanJudge, ModelJudge
from rlhf_core.reports.page import Page, Tone
from rlhf_core.reports.policy_page import policy_page
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.tasks.contest import enter, guard_inputs, open_contest
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.pages import publish_page
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.reward import JUDGE
from rlhf_pipeline.tasks.stage import Stage, stage_task
from rlhf_pipeline.tasks.unseen import borrowed_models, seen_by


@stage_task
def compare_policies(job: Job, models: Sequence[str], prompts: str) -> dict[str, Any]:
    recipe, registry, gold = job.recipe, job.registry, gold_for_comparing(job)
    split, rewards = load_split(registry, prompts), registry.versions(job.name, "reward")
    rows = split.pool("test")
    for model in [*models, *borrowed_models(job, models)]:  # one from another recipe may have been trained on them
        rows = [row for row, seen in zip(rows, seen_by(registry, model, rows), strict=True) if not seen]
    if not (rows := across_families(rows, recipe.gold.prompts)):
        raise InputError(f"{prompts} has no test prompts that are new to all. Add prompts, or raise `split.test`.")
    job.ledger.require_no_test_under_way("a comparison")
    job.ledger.record_comparison(position_after(split, rows, 0))
    rewards = [own for own in rewards if own.origin.settings["reward"].get("kind") != "pairwise"]
    proxy = recipe.reward.judge or (ModelJudge(model=rewards[-1].ref) if rewards else None)
    own = recipe.gold.model_dump(mode="json", include={"prompts", "guards", "suites", "retention"})
    settings = {"gold": own, "seed": recipe.seed, "sampling": recipe.sampling.model_dump(mode="json")}
    inputs = {f"policy_{n}": resolve_model(registry, model).identity for n, model in enumerate(models, 1)}
    inputs |= {"prompts": prompts, "gold": gold.judge.identity} | guard_inputs(registry, recipe)
    stage = Stage(job, "compare", settings, inputs | ({"reward": rewards[-1].ref} if rewards else {}))
    with stage.open() as work:
        contest = open_contest(job, split, rows, gold.judge, proxy, models[0])
        entries = {m: enter(job, contest, f"policy {n}", m if n > 1 else None, work) for n, m in enumerate(models, 1)}
        won = {
            (a, b): contest.examiner.points(entries[a].answers, [entries[b].answers], work.reporter)[0]
            for b, a in combinations(models, 2)
        }
        evidence = contest.evidence(entries, won)
        if not all(each.points for each in evidence.matches):
            raise RlhfError(f"The judge {gold.judge.name} gave no vote on any prompt. Use a stronger one.")
        evidence.gold = gold.description
        evidence.ratings = fit_ratings([game for each in evidence.matches for game in each.games()])
        page, path = _page(job, evidence, gold), job.workspace.reports(job.name) / f"compare-{stage.key[:8]}.html"
        work.reporter.metrics({f"gold/rating_{n}": evidence.ratings[m].value for n, m in enumerate(models, 1)})
        publish_page(page, "compare", path, work.run)
    return _plain(evidence) | {"verdict": page.verdict, "gold": gold.description, "report": str(path)}


def gold_for_comparing(job: Job) -> Gold:
    judge, stored = job.recipe.gold_judge, job.registry.versions(f"{job.name}+{JUDGE}", "reward")
    if isinstance(judge, HumanJudge):
        raise InputError("People judge only within a round. Name another judge with `--set gold.judge=…`.")
    if isinstance(judge, HoldoutJudge) and not stored:
        raise InputError(f"'{job.name}' has not trained its `holdout` judge yet. Run a round, or give `gold.judge`.")
    if (gold := resolve_gold(job, stored[-1].ref if stored else None)) is None:
        raise InputError(f"The recipe '{job.name}' has no judge to compare with. Give `gold.judge`.")
    return gold


def _page(job: Job, evidence: PolicyEvidence, gold: Gold) -> Page:
    leader = next(iter(evidence.ratings))
    unclear = [
        match.b if match.a == leader else match.a
        for match in evidence.matches
        if leader in (match.a, match.b) and not _clearly_wins(leader, match)
    ]
    failed = any(own.failures for own in evidence.entrants if own.name == leader)
    verdict = f"{leader} rates highest, "
    verdict += f"but does not clearly beat {', '.join(unclear)}" if unclear else "and clearly beats every other"
    unchecked = leader in _unchecked(evidence)
    verdict += "; it fails a guard" * failed + "; most guards could not be checked on it" * unchecked
    verdict += "; the judge failed its gate, so trust none of this" * bool(gold.failures)
    tone: Tone = "bad" if failed or gold.failures else "neutral" if unclear or unchecked else "good"
    baseline = f"Guards, suites, KL and alarms compare with the first, {evidence.entrants[0].name}."
    reused = "A policy that was promoted or picked on these same test prompts has a slight edge."
    return policy_page(evidence, f"{job.name}: policies compared", f"{verdict}.", tone, [baseline, reused])


def _clearly_wins(policy: str, match: Match) -> bool:
    """By the test of a first attempt at promotion."""
    points = match.points if policy == match.a else [1 - point for point in match.points]
    return sign_test(points, match.families).p_value <= level_of(1)


def _unchecked(evidence: PolicyEvidence) -> list[str]:
    return [own.name for own in evidence.entrants if own.kl is None]


def _plain(evidence: PolicyEvidence) -> dict[str, Any]:
    return {
        "ratings": {name: own.value for name, own in evidence.ratings.items()},
        "rating_intervals": {name: [own.low, own.high] for name, own in evidence.ratings.items()},
        "pairs": [
            {
                "a": own.a,
                "b": own.b,
                "win_rate": own.win_rate.value,
                "interval": [own.win_rate.low, own.win_rate.high],
                "length_controlled_win_rate": equal.value if equal else None,
                "length_controlled_interval": [equal.low, equal.high] if equal else None,
            }
            for own in evidence.matches
            for equal in [own.length_controlled]
        ],
        "guards_unchecked": _unchecked(evidence),
        "guard_failures": {own.name: own.failures for own in evidence.entrants},
        "alarms": [{"where": raised.where, **asdict(raised.alarm)} for raised in evidence.alarms],
    }
