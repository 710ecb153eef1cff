"""The test that ends a round."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from rlhf_core.atomic import atomic_path
from rlhf_core.console import say
from rlhf_core.data.records import prompt_text
from rlhf_core.data.splits import SplitPrompt
from rlhf_core.evaluation.contest import Contest, Entry
from rlhf_core.evaluation.gold import Assessment
from rlhf_core.evaluation.promotion import (
    Look,
    decide,
    draw_test_prompts,
    plan_looks,
    position_after,
    run_sequential_test,
)
from rlhf_pipeline.tasks.allowance import affordable_test_prompts
from rlhf_pipeline.tasks.contest import enter, guard_inputs, open_contest
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import proxy_settings
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task
from rlhf_pipeline.tasks.unseen import unseen_pool

SAMPLES = 4


@stage_task
def judge_candidate(job: Job, basis: Basis, candidate: str, reward: str | None, holdout: str | None) -> dict[str, Any]:
    """The fields that finish the round in the ledger."""
    position, reuses = job.ledger.test_prompts_used()
    used = {"test_position": position, "test_reuses": reuses}
    gold = resolve_gold(job, holdout)
    if gold is None:
        reason = "Nothing independent of the reward can judge it. Give `gold.judge`."
        kl = job.registry.get(candidate).origin.details["kl"]
        return {"outcome": "no_gold", "reason": reason, "kl": kl} | used

    pool = unseen_pool(job, basis, "test", reward)
    settings = job.recipe.gold.model_dump(mode="json", include={"prompts", "guards", "suites", "retention"})
    if _most_prompts(job) > job.recipe.gold.prompts:
        settings["max_prompts"] = _most_prompts(job)
    inputs = {"candidate": candidate, "champion": basis.champion, "original": basis.original, "prompts": basis.prompts}
    inputs |= {"gold": gold.judge.identity} | guard_inputs(job.registry, job.recipe) | pool.inputs
    stage = Stage(job, "test", {"gold": settings, "seed": job.recipe.seed, "used": used}, inputs)
    if (run := stage.reusable_run()) and (result := run.result()):
        say("Test: unchanged")
        return result["round"]
    with stage.open() as work:
        result = _test(job, basis, candidate, reward, gold, pool.prompts, work)
        work.run.store_result(result)
    return result["round"]


def _most_prompts(job: Job) -> int:
    """A sweep promotes nothing, and its combinations are compared on the same prompts. So it takes one look."""
    return job.recipe.gold.prompts if job.trial else job.recipe.most_test_prompts


@dataclass
class _Matches:
    """The candidate against the original and the champion, on the test prompts that have been judged so far."""

    job: Job
    basis: Basis
    candidate: str
    contest: Contest  # on all the prompts that the test may take
    hopeless: bool
    work: OpenStage
    entries: dict[str, Entry] = field(default_factory=dict)
    against_original: list[float | None] = field(default_factory=list)
    against_champion: list[float | None] = field(default_factory=list)

    def judge_first(self, count: int) -> Look:
        """Have the policies answer, and gold judge, those of the first `count` prompts that are still to do."""
        basis, done = self.basis, len(self.against_champion)
        if done:
            self.work.reporter.say(f"  Unclear after {done:,} prompts. Going on to {count:,}.")
        part = self.contest.on_prompts(slice(done, count), with_suites=not done)
        roles = {basis.champion: "champion", basis.original: "original", self.candidate: "candidate"}
        answers = {}
        for policy in dict.fromkeys([basis.original, basis.champion, self.candidate]):
            role = f"{roles[policy]} after {done}" if done else roles[policy]
            entry = enter(self.job, part, role, None if policy == basis.original else policy, self.work)
            answers[policy] = entry.answers
            if done:
                earlier = self.entries[policy]
                entry = replace(earlier, answers=earlier.answers.followed_by(entry.answers))
            self.entries[policy] = entry

        rivals = [answers[basis.original], answers[basis.champion]]
        against_original, against_champion = part.examiner.points(answers[self.candidate], rivals, self.work.reporter)
        self.against_original += against_original
        self.against_champion += against_champion
        failures = self.contest.failures(self.entries[self.candidate], self.entries[basis.original])
        return Look(self.against_champion, hopeless=self.hopeless or bool(failures))


def _planned_looks(job: Job, basis: Basis, gold: Gold, available: int, work: OpenStage) -> list[int]:
    """Saved, for the level is divided among them before anything is seen, and a resumed test has less budget left."""
    path = work.folder / "looks-1.json"
    if not path.exists():
        first = job.recipe.gold.prompts
        affordable = affordable_test_prompts(job, basis, gold.judge)
        if affordable is not None:
            available = min(available, max(first, affordable))
        with atomic_path(path) as draft:
            draft.write_text(json.dumps(plan_looks(first, available)))
    return json.loads(path.read_text())


def _test(
    job: Job, basis: Basis, candidate: str, reward: str | None, gold: Gold, pool: list[SplitPrompt], work: OpenStage
) -> dict[str, Any]:
    split = load_split(job.registry, basis.prompts)
    position, reuses = job.ledger.test_prompts_used()
    draw = draw_test_prompts(split, pool, job.recipe.gold.prompts, _most_prompts(job), position)
    looks = _planned_looks(job, basis, gold, len(draw.prompts), work)
    proxy = proxy_settings(job, reward) if job.recipe.optimize.needs_reward else None
    contest = open_contest(job, split, draw.prompts, gold.judge, proxy, basis.original)
    matches = _Matches(job, basis, candidate, contest, bool(gold.failures), work)
    attempt = 1 + job.ledger.attempts_on(basis.champion)
    test = run_sequential_test(draw.prompts, looks, attempt, matches.judge_first)

    count = test.signs.prompts
    contest = contest.on_prompts(slice(count))
    won = {(candidate, basis.original): matches.against_original, (candidate, basis.champion): matches.against_champion}
    evidence = contest.evidence(matches.entries, won)
    evidence.test = test
    evidence.test_ran_short = looks != plan_looks(job.recipe.gold.prompts, _most_prompts(job))
    over_original, over_champion = evidence.matches[0], evidence.matches[-1]
    verdict = decide(test, over_champion.win_rate, evidence.entrants[-1].failures, gold.failures)
    if reused := draw.reused(count):
        note = f"New test prompts have run out, so {reused:,} of these had been used before."
        verdict = replace(verdict, reason=f"{verdict.reason} {note}")

    wins, controlled = over_original.win_rate, over_original.length_controlled
    entry = matches.entries[candidate]
    values = {"win_rate": wins.value, "win_rate_low": wins.low, "win_rate_high": wins.high, "kl": entry.answers.kl}
    values |= {"champion_win_rate": over_champion.win_rate.value, "score": fmean(entry.answers.scores or [wins.value])}
    values |= {"alpha": test.alpha, "p_value": test.signs.p_value, "prompts": count}
    values |= ({"length_controlled_win_rate": controlled.value} if controlled else {}) | asdict(entry.answers.traits)
    values |= {f"suite/{name}": score for name, score in entry.suites.items()}
    values |= {"perplexity": entry.perplexity} if entry.perplexity else {}
    work.reporter.metrics({f"gold/test_{name}": value for name, value in values.items()})
    rows = _rows(matches, draw.prompts[:count])
    work.reporter.table("gold/test", rows)
    fields = {
        **asdict(verdict),
        "test_position": position_after(split, draw.prompts[:count], position),
        "test_reuses": reuses + bool(reused),
        "promoted": verdict.outcome == "promoted",
        "win_rate": wins.value,
        "win_rate_interval": [wins.low, wins.high],
        "length_controlled_win_rate": controlled.value if controlled else None,
        "champion_win_rate": over_champion.win_rate.value,
        "alpha": test.alpha,
        "test_prompts": count,
        "kl": entry.answers.kl,
        "gold": gold.description,
        "test_run_id": work.run.id,
    }
    return {"round": fields, "samples": rows[:: -(-len(rows) // SAMPLES)], "evidence": evidence.model_dump(mode="json")}


def _rows(matches: _Matches, prompts: Sequence[SplitPrompt]) -> list[dict[str, Any]]:
    policies = {"original": matches.basis.original, "champion": matches.basis.champion, "candidate": matches.candidate}
    columns: dict[str, Sequence[Any]] = {"prompt": [prompt_text(row.prompt) for row in prompts]}
    for role, policy in policies.items():
        answers: Assessment = matches.entries[policy].answers
        columns[role] = answers.texts
        if answers.scores:
            columns[f"{role}_gold"] = answers.scores
    columns |= {"won_over_original": matches.against_original, "won_over_champion": matches.against_champion}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
