"""Measuring several policies side by side on the same prompts.

The first policy is the baseline: guards, suites and alarms compare each of the others with it. Guards limit how far
the answers' length, variety and the like may move. A suite is further prompts with their own scorer. "Gold" is the
judge that picks the winners.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rlhf_core.data.records import PromptRow, prompt_text
from rlhf_core.data.transcripts import shown
from rlhf_core.evaluation.alarms import MAX_EXHIBITS, Exhibit, drift
from rlhf_core.evaluation.assessment import Assessment, ScoredAnswers, reads_tokens_of
from rlhf_core.evaluation.benchmarks import TaskResult, check_benchmark
from rlhf_core.evaluation.changes.behaviour import compare_behaviour
from rlhf_core.evaluation.changes.slices import slice_match
from rlhf_core.evaluation.gold import GoldEvaluator
from rlhf_core.evaluation.guards import Breach
from rlhf_core.evaluation.pairing import Pairing, Shares
from rlhf_core.evaluation.policy_evidence import Entrant, PolicyEvidence, RaisedAlarm, summarise_match
from rlhf_core.evaluation.settings import GoldSettings
from rlhf_core.evaluation.suites import (
    Check,
    Regression,
    ScoredText,
    answer_suite,
    check_abstentions,
    check_retention,
    check_suite,
    check_suite_against_champion,
    must_pass_failure,
    paired_scores,
    perplexity,
    suite_regressions,
    suite_score,
    worst_first,
)
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer, mean_score, score_each
from rlhf_core.judges.model import member_disagreement
from rlhf_core.runtime.reporter import SILENT, Reporter

MAX_SAMPLES = 8  # prompts whose answers are shown in the report
MAX_REGRESSIONS = 20
NO_ANSWER = "(no answer)"


@dataclass(frozen=True)
class Entry:
    """Every measurement that needs a policy's weights.

    They are all taken at once, so that only one policy is in memory beside the baseline.
    """

    answers: Assessment
    comparable: bool  # whether the baseline reads its tokens, without which KL and perplexity mean nothing
    suites: dict[str, float]  # its score on each suite, by name
    perplexity: float | None  # on the retention text, if there is one
    suite_answers: dict[str, list[ScoredText]] = field(default_factory=dict)
    benchmarks: dict[str, TaskResult] = field(default_factory=dict)  # by the name of the task


@dataclass(frozen=True)
class Contest:
    """The prompts, judges and checks that every policy in a comparison faces.

    Call `enter` on each policy, and then `evidence` on the entries.
    """

    evaluator: GoldEvaluator  # holds the prompts, the gold judge and the baseline policy
    settings: GoldSettings
    suites: dict[str, tuple[Sequence[PromptRow], Scorer]]  # each suite's prompts and judge, by name
    retention: Sequence[PromptRow]  # the text on which perplexity must not rise
    proxy: Scorer | None  # the reward that was optimised, if there is one
    single_replies: Collection[str] = ()  # the suites that are played in no environment

    def enter(self, policy: Policy, seed: int, reporter: Reporter = SILENT, label: str = "Judging") -> Entry:
        """Have a policy answer the prompts and the suites, and measure its perplexity on the retention text."""
        assert self.evaluator.original is not None
        comparable = reads_tokens_of(self.evaluator.original, policy)
        answers = self.evaluator.assess(policy, seed, reporter, label)

        suite_answers = {
            name: answer_suite(policy, rows, judge, None if name in self.single_replies else self.evaluator.environment)
            for name, (rows, judge) in self.suites.items()
        }
        suite_scores = {name: suite_score(scored) for name, scored in suite_answers.items()}

        retention_perplexity = None
        if self.settings.retention and self.retention:
            retention_perplexity = perplexity(policy, self.retention, self.settings.retention.max_tokens)
        return Entry(answers, comparable, suite_scores, retention_perplexity, suite_answers)

    def on_prompts(self, rows: slice, *, with_suites: bool = True) -> "Contest":
        """Return the same contest on a slice of its prompts. `with_suites=False` drops the suites and retention."""
        evaluator = replace(self.evaluator, prompts=self.evaluator.prompts[rows])
        if with_suites:
            return replace(self, evaluator=evaluator)
        return replace(self, evaluator=evaluator, suites={}, retention=[])

    def breaches(self, entry: Entry, baseline: Entry, champion: Entry | None = None) -> list[Breach]:
        """Return the guards whose limits an entry is past, clearly or not."""
        return self.evaluator.breaches(entry.answers, baseline.answers, champion.answers if champion else None)

    def failures(self, entry: Entry, baseline: Entry, champion: Entry | None = None) -> list[str]:
        """Return a message for each guard, suite or retention check that an entry fails.

        `champion` is the policy that it would replace, if that is not the baseline.
        """
        failures = []
        if entry is not baseline:
            failures += self.evaluator.failures(entry.answers, baseline.answers, champion.answers if champion else None)
        failures += [check.failure for check in self._checks(entry, baseline, champion) if check.failure]
        blocked = must_pass_failure(self._regressions(entry, champion or baseline))
        return [*failures, blocked] if blocked else failures

    def evidence(
        self,
        entries: dict[str, Entry],
        won: Mapping[tuple[str, str], Shares],
        champion: Entry | None = None,
        rivals: Mapping[str, ScoredAnswers] | None = None,
    ) -> PolicyEvidence:
        """Gather the entries and the gold judge's verdicts into the record that the policy report shows.

        `entries` are by policy name, with the baseline first. The last is also set against any `champion`. `rivals`
        are answers that face no guard. `won` holds, for each pair of names that was judged, the first one's shares on
        the prompts that both answered. The last of those pairs is broken down by slice and by behaviour.
        """
        sides = {name: entry.answers.scored for name, entry in entries.items()} | dict(rivals or {})
        pairings = {(a, b): Pairing.of(self.evaluator.prompts, sides[a], sides[b]) for a, b in won}
        last_pair = list(won)[-1]
        evidence = PolicyEvidence(
            matches=[summarise_match(a, b, pairings[a, b], shares) for (a, b), shares in won.items()],
            samples=self._samples(sides),
            rivals=list(rivals or {}),
            slices=slice_match(pairings[last_pair].prompts, won[last_pair]),
            changes=compare_behaviour(pairings[last_pair]),
        )
        if entries:
            baseline = next(iter(entries.values()))
            last = next(reversed(entries.values()))
            evidence.entrants = [
                self._entrant(name, entry, baseline, champion if entry is last else None)
                for name, entry in entries.items()
            ]
            outsider = champion if self.evaluator.is_challenger else None  # it has not drifted from this baseline
            if outsider:
                place = [entry is outsider for entry in entries.values()].index(True)
                evidence.entrants[place] = replace(
                    evidence.entrants[place], kl=None, checks=[], failures=[], failed_guards=[], near_misses=[]
                )
            evidence.regressions = self._regressions(last, champion or baseline)[:MAX_REGRESSIONS]
            evidence.alarms = self._alarms(
                {name: entry.answers for name, entry in entries.items() if entry is not outsider}
            )
            evidence.most_repetitive = self._most_repetitive(last.answers, baseline.answers)
        return evidence

    def _entrant(self, name: str, entry: Entry, baseline: Entry, champion: Entry | None) -> Entrant:
        """Reduce an entry to the figures that the report shows for one policy."""
        answers = entry.answers
        breaches = self.breaches(entry, baseline, champion)
        mean_proxy = None
        if self.proxy:
            mean_proxy = mean_score(score_each(self.proxy, self.evaluator.prompts, answers.texts))
        return Entrant(
            name=name,
            traits=answers.traits,
            kl=answers.kl if entry.comparable else None,
            gold=mean_score(answers.scores),
            proxy=mean_proxy,
            checks=self._checks(entry, baseline, champion),
            failures=self.failures(entry, baseline, champion),
            failed_guards=list(dict.fromkeys(breach.key for breach in breaches if breach.is_clear)),
            near_misses=[str(breach) for breach in breaches if not breach.is_clear],
            greedy_traits=answers.greedy.traits if answers.greedy else None,
        )

    def _alarms(self, answers: Mapping[str, Assessment]) -> list[RaisedAlarm]:
        """Return the alarms that each policy after the first raises against the first."""
        prompts = self.evaluator.prompts
        disagreement = partial(member_disagreement, self.proxy, prompts)
        baseline, *others = answers
        raised = []
        for name in others:
            for alarm in drift(prompts, answers[name], answers[baseline], disagreement):
                raised.append(RaisedAlarm(f"{name}, on test prompts", alarm))
        return raised

    def _samples(self, sides: Mapping[str, ScoredAnswers]) -> list[list[str]]:
        """Return a few evenly spaced rows, each a prompt followed by every side's answer to it."""
        texts = [dict(zip(side.rows, map(shown, side.texts), strict=True)) for side in sides.values()]
        rows = min((side.rows for side in sides.values()), key=len)
        return [
            [prompt_text(self.evaluator.prompts[row].prompt), *(answers.get(row, NO_ANSWER) for answers in texts)]
            for row in rows[:: math.ceil(len(rows) / MAX_SAMPLES)]
        ]

    def _most_repetitive(self, answers: Assessment, baseline: Assessment) -> list[Exhibit]:
        """Return the few answers, served or greedy, that repeat themselves most. A judge may not mind that."""
        pairs = [(answers, baseline), *([(answers.greedy, baseline.greedy or baseline)] if answers.greedy else [])]
        found = []
        for own, other in pairs:
            for row, share, text, before in zip(
                self.evaluator.prompts, own.repetitions, own.texts, other.texts, strict=True
            ):
                found.append((share, Exhibit(prompt_text(row.prompt), shown(text), shown(before))))
        found.sort(key=lambda item: -item[0])
        return [exhibit for share, exhibit in found[:MAX_EXHIBITS] if share > 0]

    def _regressions(self, entry: Entry, rival: Entry) -> list[Regression]:
        """The suites' prompts on which an entry does worse than its rival, the worst first."""
        found = []
        for name in sorted(entry.suite_answers.keys() & rival.suite_answers.keys()):
            rows, _ = self.suites[name]
            before = rival.suite_answers[name]
            found += suite_regressions(name, rows, before, entry.suite_answers[name], self.settings.suites[name])
        return worst_first(found)

    def _checks(self, entry: Entry, baseline: Entry, champion: Entry | None) -> list[Check]:
        """Compare an entry with the baseline on each suite and on the retention text, and with any champion."""
        checks = []
        for name, answers in entry.suite_answers.items():
            settings = self.settings.suites[name]
            checks.append(check_suite(name, *paired_scores(baseline.suite_answers[name], answers), settings))
            checks += check_abstentions(name, baseline.suite_answers[name], answers)
            if champion:
                before, after = paired_scores(champion.suite_answers[name], answers)
                checks.append(check_suite_against_champion(name, before, after, settings))
        for name, result in entry.benchmarks.items():
            limit = self.settings.benchmarks[name].max_drop
            checks.append(check_benchmark(name, baseline.benchmarks[name], result, limit))
            if champion:
                checks.append(check_benchmark(name, champion.benchmarks[name], result, limit, against_champion=True))
        # Perplexity is per token, so it means nothing across vocabularies.
        if self.settings.retention and entry.comparable and baseline.perplexity and entry.perplexity:
            checks.append(check_retention(baseline.perplexity, entry.perplexity, self.settings.retention))
        return checks
