"""Policies side by side on the same prompts. The first is the baseline for guards, suites and alarms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from rlhf_core.data.records import PromptRow, prompt_text
from rlhf_core.evaluation.alarms import drift
from rlhf_core.evaluation.gold import Assessment, Examiner
from rlhf_core.evaluation.policy_evidence import Entrant, PolicyEvidence, Raised, match
from rlhf_core.evaluation.settings import GoldSettings
from rlhf_core.evaluation.suites import Check, check_retention, check_suite, perplexity, suite_score
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.judges.model import member_disagreement
from rlhf_core.reporter import SILENT, Reporter

SAMPLES = 8


@dataclass(frozen=True)
class Entry:
    """All that needs the policy itself, so that only one is in memory beside the baseline."""

    answers: Assessment
    comparable: bool  # whether the baseline reads its tokens, and so can measure its KL and fluency
    suites: dict[str, float]
    perplexity: float | None


@dataclass(frozen=True)
class Contest:
    examiner: Examiner
    settings: GoldSettings
    suites: dict[str, tuple[Sequence[PromptRow], Scorer]]
    retention: Sequence[PromptRow]
    proxy: Scorer | None
    suite_seed: int  # the same for all, so that luck does not look like a drop

    def enter(self, policy: Policy, seed: int, reporter: Reporter = SILENT, label: str = "Judging") -> Entry:
        baseline, retention = self.examiner.original, self.settings.retention
        comparable = (
            policy is baseline or policy.encoder.tokenizer.get_vocab() == baseline.encoder.tokenizer.get_vocab()
        )
        examiner = self.examiner if comparable else replace(self.examiner, original=policy)
        answers = examiner.assess(policy, seed, reporter, label)
        suites = {name: suite_score(policy, *own, self.suite_seed) for name, own in self.suites.items()}
        on_text = perplexity(policy, self.retention, retention.max_tokens) if retention and self.retention else None
        return Entry(answers, comparable, suites, on_text)

    def on_prompts(self, rows: slice, *, with_suites: bool = True) -> "Contest":
        """The same contest on some of its prompts and, unless `with_suites`, with no suites or retention text."""
        contest = replace(self, examiner=replace(self.examiner, prompts=self.examiner.prompts[rows]))
        return contest if with_suites else replace(contest, suites={}, retention=[])

    def failures(self, entry: Entry, baseline: Entry) -> list[str]:
        """Of the guards, the suites and retention."""
        guarded = entry.comparable and entry is not baseline
        failures = self.examiner.failures(entry.answers, baseline.answers) if guarded else []
        return failures + [check.failure for check in self._checks(entry, baseline) if check.failure]

    def evidence(
        self, entries: dict[str, Entry], won: Mapping[tuple[str, str], Sequence[float | None]]
    ) -> PolicyEvidence:
        """`won` holds, for each pair that met, the first's points."""
        prompts, answers = self.examiner.prompts, {name: entry.answers for name, entry in entries.items()}
        baseline, *others = entries
        disagreement = partial(member_disagreement, self.proxy, prompts)
        rows = zip([prompt_text(row.prompt) for row in prompts], *(own.texts for own in answers.values()), strict=True)
        return PolicyEvidence(
            entrants=[self._entrant(name, entry, entries[baseline]) for name, entry in entries.items()],
            matches=[match(answers, a, b, points, prompts) for (a, b), points in won.items()],
            alarms=[
                Raised(f"{name}, on test prompts", alarm)
                for name in others
                for alarm in drift(prompts, answers[name], answers[baseline], disagreement)
            ],
            samples=[list(row) for row in rows][:: -(-len(prompts) // SAMPLES)],
        )

    def _entrant(self, name: str, entry: Entry, baseline: Entry) -> Entrant:
        own, checks = entry.answers, self._checks(entry, baseline)
        failures = self.failures(entry, baseline)
        proxy = fmean(score_each(self.proxy, self.examiner.prompts, own.texts)) if self.proxy else None
        gold = fmean(own.scores) if own.scores else None
        return Entrant(name, own.traits, own.kl if entry.comparable else None, gold, proxy, checks, failures)

    def _checks(self, entry: Entry, baseline: Entry) -> list[Check]:
        settings = self.settings
        checks = [check_suite(n, baseline.suites[n], own, settings.suites[n]) for n, own in entry.suites.items()]
        # Perplexity is for each token, so it means nothing across vocabularies.
        if settings.retention and entry.comparable and baseline.perplexity and entry.perplexity:
            checks.append(check_retention(baseline.perplexity, entry.perplexity, settings.retention))
        return checks
