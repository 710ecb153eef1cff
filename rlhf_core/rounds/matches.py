"""The matches of a round's test: the candidate against the original, the champion and any rivals, look by look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlhf_core.data.records import prompt_text
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.data.transcripts import shown
from rlhf_core.evaluation.assessment import ScoredAnswers
from rlhf_core.evaluation.benchmarks import TaskResult
from rlhf_core.evaluation.contest import Contest, Entry
from rlhf_core.evaluation.merit import Merit, weigh_merit
from rlhf_core.evaluation.pairing import Pairing, judge_pairings, scored_by
from rlhf_core.evaluation.policy_evidence import Match, summarise_match
from rlhf_core.evaluation.promotion import (
    Look,
)
from rlhf_core.evaluation.statistics.sign_test import sign_test
from rlhf_core.evaluation.suites import Regression, ScoredText, worst_first
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.rounds.contenders import in_round
from rlhf_core.rounds.contest import enter
from rlhf_core.rounds.gold import Gold, doubts_that_count
from rlhf_core.rounds.rivals import rival_answers
from rlhf_core.rounds.setup import RoundPolicies, Setup, Workdir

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
    benchmarks: Mapping[str, dict[str, TaskResult]] = field(default_factory=dict)  # by policy, and then by task


@dataclass
class Matches:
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
    # Rivals answer the prompts of the first look.
    rivals: dict[str, ScoredAnswers] = field(default_factory=dict)
    rival_matches: list[Match] = field(default_factory=list)

    @property
    def champion(self) -> Entry | None:
        """The champion's entry, unless the champion is the original."""
        policies = self.given.policies
        return None if policies.champion == policies.original else self.entries[policies.champion]

    def suite_scores(self) -> dict[str, dict[str, float]]:
        """For each suite, the score of the original, the champion and the candidate."""
        names = self.entries[self.given.candidate].suites
        return {name: {role: self.entries[one].suites[name] for role, one in self._roles.items()} for name in names}

    def benchmark_scores(self) -> dict[str, dict[str, float]]:
        """The same for each task of `gold.benchmarks`."""
        results = {role: self.entries[one].benchmarks for role, one in self._roles.items()}
        return {name: {role: own[name].score for role, own in results.items()} for name in results["candidate"]}

    def worst_losses(self, prompts: Sequence[SplitPrompt]) -> list[Regression]:
        """The test prompts on which the candidate loses most clearly to the champion."""
        champion = self.entries[self.given.policies.champion].answers
        candidate = self.entries[self.given.candidate].answers
        losses = []
        for row, share in enumerate(self.against_champion):
            if share is not None and share < 0.5:
                # A judge that only compares gives no scores, so the shares of the votes stand in.
                before = ScoredText(shown(champion.texts[row]), champion.scores[row] if champion.scores else 1 - share)
                after = ScoredText(shown(candidate.texts[row]), candidate.scores[row] if candidate.scores else share)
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
        baseline = in_round(self.setup, self.given.policies, original)
        answers = {}
        for policy in dict.fromkeys([original, champion, candidate]):
            role = f"{roles[policy]} after {done}" if done else roles[policy]
            seed = self.setup.seed(f"{self.given.seed_name} {role}")
            contender = in_round(self.setup, self.given.policies, policy)
            entry = enter(self.setup, part, role, contender, baseline, seed, self.workdir)
            entry = replace(entry, benchmarks=self.given.benchmarks.get(policy, {}))
            answers[policy] = entry.answers.scored
            if done:
                earlier = self.entries[policy]
                entry = replace(earlier, answers=earlier.answers.followed_by(entry.answers))
            self.entries[policy] = entry

        prompts = part.evaluator.prompts
        rivals = {} if done else self._answers_of_rivals(prompts)
        opponents = [answers[original], answers[champion], *rivals.values()]
        pairings = [Pairing.of(prompts, answers[candidate], opponent) for opponent in opponents]
        against_original, against_champion, *against_rivals = judge_pairings(part.evaluator.judge, pairings, reporter)
        self.against_original += against_original
        self.against_champion += against_champion
        self.rivals |= rivals
        for name, pairing, shares in zip(rivals, pairings[2:], against_rivals, strict=True):
            self.rival_matches.append(summarise_match(candidate, name, pairing, shares))
        return self._look(count)

    def _answers_of_rivals(self, prompts: Sequence[SplitPrompt]) -> dict[str, ScoredAnswers]:
        judge = self.contest.evaluator.judge
        return {
            name: scored_by(
                judge, prompts, rival_answers(self.setup, name, rival, prompts, self.given.split, self.workdir)
            )
            for name, rival in self.setup.recipe.gold.rivals.items()
        }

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
            columns[role] = list(map(shown, answers.texts))
            if answers.greedy:
                columns[f"{role}_greedy"] = list(map(shown, answers.greedy.texts))
            if answers.scores:
                columns[f"{role}_gold"] = answers.scores
        for name, rival in self.rivals.items():
            texts = dict(zip(rival.rows, map(shown, rival.texts), strict=True))
            columns[f"rival_{name}"] = [texts.get(row) for row in range(len(prompts))]
        columns["won_over_original"] = self.against_original
        columns["won_over_champion"] = self.against_champion
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
