"""The test that ends a round: whether the candidate replaces the champion.

The candidate is the policy that the round trained, the champion is the best so far, and "gold" is the judge between
them. The test takes "looks": it judges a batch of prompts, and goes on to more only while the result is unclear.
Guards are limits on how far the answers' length, variety, repetition and fluency may move from the original policy's.
Those on repetition and unfinished answers also hold against the champion, and all do if it has another base model.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from rlhf_core.evaluation.contest import Entry
from rlhf_core.evaluation.policy_evidence import PolicyEvidence
from rlhf_core.evaluation.promotion import (
    decide,
    draw_test_prompts,
    face_rivals,
    level_of_a_look,
    plan_looks,
    position_after,
    run_sequential_test,
)
from rlhf_core.judges.base import mean_score
from rlhf_core.rounds.allowance import affordable_test_prompts
from rlhf_core.rounds.contest import open_contest
from rlhf_core.rounds.decision import Decision
from rlhf_core.rounds.gold import doubts_that_count
from rlhf_core.rounds.matches import Matches, PromotionInput
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.runtime.atomic import atomic_path

SAMPLES = 3  # unpicked rows of the table of answers that are kept with the result


@dataclass(frozen=True)
class PromotionResult:
    decision: Decision
    evidence: PolicyEvidence
    samples: list[dict[str, Any]]  # a few rows of the table of answers


def undecided(kl: float | None, position: int, reuses: int) -> Decision:
    """The end of a round that has no gold judge."""
    reason = "Nothing independent of the reward can judge it. Give `gold.judge`."
    return Decision(outcome="no_gold", reason=reason, test_position=position, test_reuses=reuses, kl=kl)


def judge_candidate(setup: Setup, given: PromotionInput, workdir: Workdir) -> PromotionResult:
    """Run the sequential test against the champion, and the guards."""
    policies = given.policies
    first_look = setup.recipe.gold.prompts
    draw = draw_test_prompts(
        given.split, given.pool, first=first_look, most=given.most_prompts, position=given.position
    )
    looks = _planned_looks(setup, given, len(draw.prompts), workdir)
    judge = setup.load_judge(given.gold.judge)
    contest = open_contest(setup, given.split, draw.prompts, judge, given.proxy, is_challenger=policies.is_challenger)
    matches = Matches(setup, given, contest, workdir, level_of_a_look(given.attempt, looks))
    test = run_sequential_test(draw.prompts, looks, given.attempt, matches.judge_up_to)

    count = test.signs.prompts
    points = {
        (given.candidate, policies.original): matches.against_original,
        (given.candidate, policies.champion): matches.against_champion,
    }
    evidence = contest.on_prompts(slice(count)).evidence(matches.entries, points, matches.champion, matches.rivals)
    evidence.rival_matches = matches.rival_matches
    evidence.regressions += matches.worst_losses(draw.prompts[:count])
    evidence.test = test
    evidence.test_ran_short = looks != plan_looks(first_look, given.most_prompts)
    over_original = evidence.matches[0]
    over_champion = evidence.matches[-1]
    merit = doubts_that_count(over_champion.merit, setup.recipe, given.gold.judge.settings)
    verdict = decide(test, over_champion.win_rate, evidence.entrants[-1].failures, given.gold.failures, merit)
    lost_to = [match.b for match in matches.rival_matches if match.is_clear_loss]
    verdict = face_rivals(verdict, {match.b: match.win_rate for match in matches.rival_matches}, lost_to)

    reason = verdict.reason
    reused = draw.reused(count)
    if reused:
        reason += f" New test prompts have run out, so {reused:,} of these had been used before."
    entry = matches.entries[given.candidate]
    controlled = over_original.length_controlled
    decision = Decision(
        outcome=verdict.outcome,
        reason=reason,
        test_position=position_after(given.split, draw.prompts[:count], given.position),
        test_reuses=given.reuses + 1 if reused else given.reuses,
        kl=entry.answers.kl,
        promoted=verdict.outcome == "promoted",
        win_rate=over_original.win_rate.value,
        win_rate_interval=[over_original.win_rate.low, over_original.win_rate.high],
        length_controlled_win_rate=controlled.value if controlled else None,
        champion_win_rate=over_champion.win_rate.value,
        alpha=test.alpha,
        test_prompts=count,
        gold=given.gold.description,
        suites=matches.suite_scores(),
        benchmarks=matches.benchmark_scores(),
        rivals={match.b: match.win_rate.value for match in matches.rival_matches},
    )
    rows = matches.table(draw.prompts[:count])
    workdir.reporter.metrics(_metrics(evidence, entry))
    workdir.reporter.table("gold/test", rows)
    return PromotionResult(decision, evidence, rows[:: math.ceil(len(rows) / SAMPLES)])


def _planned_looks(setup: Setup, given: PromotionInput, available: int, workdir: Workdir) -> list[int]:
    """The numbers of prompts at which the test looks, as far as the prompts and the judge's budget go.

    They are saved: the error level is divided among them before anything is seen, and a resumed test, which has less
    budget left, must keep that division.
    """
    path = workdir.folder / "looks-1.json"
    if not path.exists():
        first = setup.recipe.gold.prompts
        affordable = affordable_test_prompts(setup, given.policies, given.gold.judge)
        if affordable is not None:
            available = min(available, max(first, affordable))
        with atomic_path(path) as draft:
            draft.write_text(json.dumps(plan_looks(first, available)))
    return json.loads(path.read_text())


def _metrics(evidence: PolicyEvidence, candidate: Entry) -> dict[str, float]:
    assert evidence.test is not None
    over_original = evidence.matches[0]
    wins = over_original.win_rate
    values = {
        "win_rate": wins.value,
        "win_rate_low": wins.low,
        "win_rate_high": wins.high,
        "kl": candidate.answers.kl,
        "champion_win_rate": evidence.matches[-1].win_rate.value,
        "score": mean_score(candidate.answers.scores or [wins.value]),
        "abstained": evidence.test.signs.unjudged / evidence.test.signs.prompts,
        "alpha": evidence.test.alpha,
        "p_value": evidence.test.signs.p_value,
        "prompts": evidence.test.signs.prompts,
        **asdict(candidate.answers.traits),
    }
    if over_original.length_controlled:
        values["length_controlled_win_rate"] = over_original.length_controlled.value
    for name, score in candidate.suites.items():
        values[f"suite/{name}"] = score
    for match in evidence.rival_matches:
        values[f"rival/{match.b}"] = match.win_rate.value
    if candidate.perplexity:
        values["perplexity"] = candidate.perplexity
    return {f"gold/test_{name}": value for name, value in values.items() if value is not None}
