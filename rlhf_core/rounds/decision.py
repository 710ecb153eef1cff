"""How a round ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rlhf_core.evaluation.authority import Authority, Word
from rlhf_core.evaluation.policy_evidence import Confirmation
from rlhf_core.evaluation.promotion import decide_confirmation
from rlhf_core.evaluation.rewards.audit import JudgeAudit
from rlhf_core.evaluation.statistics.intervals import Estimate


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
    benchmarks: dict[str, dict[str, float]] = field(default_factory=dict)  # the same, of each task
    rivals: dict[str, float] = field(default_factory=dict)  # the candidate's win rate over each
    confirm_win_rate: float | None = None  # over the champion, by the judge of `gold.confirm`, if it was asked
    confirm_prompts: int | None = None
    judge_audit: JudgeAudit | None = None  # of gold, against people's votes on those prompts
    rests_on: Authority | None = None
    agreement_with_people: Estimate | None = None  # of the model on whose word it rests, if that was checked

    def after(self, confirmation: Confirmation) -> "Decision":
        """The decision once the judge of `gold.confirm` has had its say."""
        verdict = decide_confirmation(confirmation.judge, confirmation.test, confirmation.win_rate)
        reason = f"{self.reason} {verdict.reason}"
        if confirmation.reused_prompts:
            reason += f" {confirmation.reused_prompts:,} of those pairs answer prompts that a test had used before."
        return replace(
            self,
            outcome=verdict.outcome,
            promoted=verdict.outcome == "promoted",
            reason=reason,
            test_position=max(self.test_position, confirmation.position),
            confirm_win_rate=confirmation.win_rate.value,
            confirm_prompts=confirmation.test.signs.prompts,
            judge_audit=confirmation.audit,
        )

    def resting_on(self, word: Word) -> "Decision":
        return replace(
            self, reason=f"{self.reason} {word}", rests_on=word.authority, agreement_with_people=word.agreement
        )

    def without_promotion(self) -> "Decision":
        """The same decision in a sweep, where a candidate that passes is only called better."""
        return replace(self, promoted=False, outcome="better") if self.promoted else self

    def pending_approval(self) -> "Decision":
        """The same decision where a person has the last word on a candidate that passes."""
        return replace(self, promoted=False, outcome="awaiting_approval") if self.promoted else self
