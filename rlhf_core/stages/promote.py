"""The test that ends a round: whether the candidate replaces the champion.

The candidate is the policy that the round trained, the champion is the best so far, and "gold" is the judge between
them. The test takes "looks": it judges a batch of prompts, and goes on to more only while the result is unclear.
Guards are limits on how far the answers' length, variety, repetition and fluency may move from the original policy's.
Those on repetition and unfinished answers also hold against the champion.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rlhf_core.data.records import prompt_text
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.evaluation.contest import Contest, Entry
from rlhf_core.evaluation.merit import Merit, weigh_merit
from rlhf_core.evaluation.policy_evidence import PolicyEvidence
from rlhf_core.evaluation.promotion import (
    Look,
    decide,
    draw_test_prompts,
    level_of_a_look,
    plan_looks,
    position_after,
    run_sequential_test,
)
from rlhf_core.evaluation.statistics.sign_test import sign_test
from rlhf_core.evaluation.suites import Regression, ScoredText, worst_first
from rlhf_core.judges.base import mean_score
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.rounds.allowance import affordable_test_prompts
from rlhf_core.rounds.contest import enter, open_contest
from rlhf_core.rounds.gold import Gold, doubts_that_count
from rlhf_core.rounds.setup import RoundPolicies, Setup, Workdir
from rlhf_core.runtime.atomic import atomic_path

SAMPLES = 3  # unpicked rows of the table of answers that are kept with the result
WORST_LOSSES = 4
NO_SIGN_OF_MERIT = 0.4  # a p-value at equal length from which more prompts are not worth their cost


@dataclass(frozen=True)
class PromotionInput:
    candidate: str  # the name of the policy to test
    policies: RoundPolicies
    gold: Gold
    proxy: JudgeSettings | None  # the reward that it was trained on, whose scores are only reported
    split: Split
    pool: Sequence[SplitPrompt]  # the test prompts that no model of the round has seen
    most_prompts: int  # the most that the test may use, over all its looks
    attempt: int  # which challenger of this champion it is, counted from 1
    position: int  # the split's prompts before this index, and their near-duplicates, count as used by earlier tests
    reuses: int  # how many earlier tests had to reuse prompts
    seed_name: str = "test"  # another name draws other answers


@dataclass(frozen=True)
class Decision:
    """How a round ends. The ledger keeps these fields under the same names."""

    outcome: str  # a key of `report.VERDICTS`, such as "promoted"
    reason: str  # the figures behind it, in words
    test_position: int  # `PromotionInput.position` for the next test
    test_reuses: int  # `PromotionInput.reuses` for the next test
    kl: float | None  # to the original policy
    promoted: bool = False
    win_rate: float | None = None  # over the original policy
    win_rate_interval: Sequence[float] | None = None
    length_controlled_win_rate: float | None = None  # over the original policy, at equal length
    champion_win_rate: float | None = None  # the candidate's win rate over the champion
    alpha: float | None = None  # the chance of a false promotion that this test allowed
    test_prompts: int | None = None  # how many the test used
    gold: str | None = None  # the judge's description
    test_run_id: str | None = None  # the run with which the test's evidence is stored
    suites: dict[str, dict[str, float]] = field(default_factory=dict)  # each suite's score, by the policy's role

    def without_promotion(self) -> "Decision":
        """The same decision in a sweep, where a candidate that passes is only called better."""
        return replace(self, promoted=False, outcome="better") if self.promoted else self

    def pending_approval(self) -> "Decision":
        """The same decision where a person has the last word on a candidate that passes."""
        return replace(self, promoted=False, outcome="awaiting_approval") if self.promoted else self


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
    contest = open_contest(setup, given.split, draw.prompts, gold=judge, proxy=given.proxy)
    matches = _Matches(setup, given, contest, workdir, level_of_a_look(given.attempt, looks))
    test = run_sequential_test(draw.prompts, looks, given.attempt, matches.judge_up_to)

    count = test.signs.prompts
    points = {
        (given.candidate, policies.original): matches.against_original,
        (given.candidate, policies.champion): matches.against_champion,
    }
    evidence = contest.on_prompts(slice(count)).evidence(matches.entries, points, matches.champion)
    evidence.regressions += matches.worst_losses(draw.prompts[:count])
    evidence.test = test
    evidence.test_ran_short = looks != plan_looks(first_look, given.most_prompts)
    over_original = evidence.matches[0]
    over_champion = evidence.matches[-1]
    merit = doubts_that_count(over_champion.merit, setup.recipe, given.gold.judge.settings)
    verdict = decide(test, over_champion.win_rate, evidence.entrants[-1].failures, given.gold.failures, merit)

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
    )
    rows = matches.table(draw.prompts[:count])
    workdir.reporter.metrics(_metrics(evidence, entry))
    workdir.reporter.table("gold/test", rows)
    return PromotionResult(decision, evidence, rows[:: math.ceil(len(rows) / SAMPLES)])


@dataclass
class _Matches:
    """The candidate against the original and the champion, on the test prompts that have been judged so far."""

    setup: Setup
    given: PromotionInput
    contest: Contest  # on all the prompts that the test may take
    workdir: Workdir
    level: float  # the largest p-value that passes
    entries: dict[str, Entry] = field(default_factory=dict)  # each policy's answers and measurements, by its name
    # The candidate's share of the votes on each prompt.
    against_original: list[float | None] = field(default_factory=list)
    against_champion: list[float | None] = field(default_factory=list)

    @property
    def champion(self) -> Entry | None:
        """The champion's entry, unless the champion is the original."""
        policies = self.given.policies
        return None if policies.champion == policies.original else self.entries[policies.champion]

    def suite_scores(self) -> dict[str, dict[str, float]]:
        """For each suite, the score of the original, the champion and the candidate."""
        names = self.entries[self.given.candidate].suites
        return {name: {role: self.entries[one].suites[name] for role, one in self._roles.items()} for name in names}

    def worst_losses(self, prompts: Sequence[SplitPrompt]) -> list[Regression]:
        """The test prompts on which the candidate loses most clearly to the champion."""
        champion = self.entries[self.given.policies.champion].answers
        candidate = self.entries[self.given.candidate].answers
        losses = []
        for row, share in enumerate(self.against_champion):
            if share is not None and share < 0.5:
                # A judge that only compares gives no scores, so the shares of the votes stand in.
                before = ScoredText(champion.texts[row], champion.scores[row] if champion.scores else 1 - share)
                after = ScoredText(candidate.texts[row], candidate.scores[row] if candidate.scores else share)
                losses.append(Regression("the test", prompt_text(prompts[row].prompt), before, after))
        return worst_first(losses)[:WORST_LOSSES]

    @property
    def _roles(self) -> dict[str, str]:
        policies = self.given.policies
        return {"original": policies.original, "champion": policies.champion, "candidate": self.given.candidate}

    def judge_up_to(self, count: int) -> Look:
        """Have the policies answer, and gold judge, those of the first `count` prompts that are still to do."""
        original = self.given.policies.original
        champion = self.given.policies.champion
        candidate = self.given.candidate
        reporter = self.workdir.reporter
        done = len(self.against_champion)
        if done:
            reporter.say(f"  Unclear after {done:,} prompts. Going on to {count:,}.")
            for breach in self.contest.breaches(self.entries[candidate], self.entries[original], self.champion):
                reporter.say(f"    A guard is in doubt: {breach}.")
        part = self.contest.on_prompts(slice(done, count), with_suites=not done)

        # Until a first promotion the champion is the original. It then answers once, in the role "original".
        roles = {champion: "champion", original: "original", candidate: "candidate"}
        answers = {}
        for policy in dict.fromkeys([original, champion, candidate]):
            role = f"{roles[policy]} after {done}" if done else roles[policy]
            seed = self.setup.seed(f"{self.given.seed_name} {role}")
            entry = enter(self.setup, part, role=role, model=policy, baseline=original, seed=seed, workdir=self.workdir)
            answers[policy] = entry.answers
            if done:
                earlier = self.entries[policy]
                entry = replace(earlier, answers=earlier.answers.followed_by(entry.answers))
            self.entries[policy] = entry

        rivals = [answers[original], answers[champion]]
        against_original, against_champion = part.evaluator.points(answers[candidate], rivals, reporter)
        self.against_original += against_original
        self.against_champion += against_champion
        return self._look(count)

    def _look(self, count: int) -> Look:
        """The verdicts on the first `count` prompts, and whether anything else rules a promotion out or is unclear."""
        candidate = self.entries[self.given.candidate]
        original = self.entries[self.given.policies.original]
        merit = self._merit(count)
        failures = self.contest.failures(candidate, original, self.champion)
        is_distrusted = bool(self.given.gold.failures) or merit.p_at_worst > NO_SIGN_OF_MERIT
        is_only_longer = merit.p_at_equal_length > NO_SIGN_OF_MERIT
        has_doubts = max(merit.p_at_equal_length, merit.p_at_worst) > self.level
        is_significant = sign_test(self.against_champion, self._families(count)).p_value <= self.level
        return Look(
            self.against_champion,
            hopeless=bool(failures) or is_distrusted or (is_only_longer and is_significant),
            in_doubt=has_doubts or bool(self.contest.breaches(candidate, original, self.champion)),
        )

    def _merit(self, count: int) -> Merit:
        candidate = self.entries[self.given.candidate].answers
        champion = self.entries[self.given.policies.champion].answers
        merit = weigh_merit(self.against_champion, candidate, champion, self._families(count))
        return doubts_that_count(merit, self.setup.recipe, self.given.gold.judge.settings)

    def _families(self, count: int) -> list[str]:
        return [row.family for row in self.contest.evaluator.prompts[:count]]

    def table(self, prompts: Sequence[SplitPrompt]) -> list[dict[str, Any]]:
        """A row for each prompt, with every policy's answer and who won."""
        columns: dict[str, Sequence[Any]] = {"prompt": [prompt_text(row.prompt) for row in prompts]}
        for role, policy in self._roles.items():
            answers = self.entries[policy].answers
            columns[role] = answers.texts
            if answers.greedy:
                columns[f"{role}_greedy"] = answers.greedy.texts
            if answers.scores:
                columns[f"{role}_gold"] = answers.scores
        columns["won_over_original"] = self.against_original
        columns["won_over_champion"] = self.against_champion
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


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
    if candidate.perplexity:
        values["perplexity"] = candidate.perplexity
    return {f"gold/test_{name}": value for name, value in values.items() if value is not None}
