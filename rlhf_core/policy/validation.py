"""Evaluation during training: which checkpoint is best, and when to stop.

The proxy is the reward that training raises. Gold is an independent judge, which shows whether the answers improved.
Guards are limits on how far the answers' length, variety, repetition and fluency may move from the original policy's.
Those on repetition and unfinished answers also hold against the champion.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean

from rlhf_core.data.records import prompt_text
from rlhf_core.data.transcripts import shown
from rlhf_core.evaluation.alarms import Alarm, ScoredCheckpoint, drift, over_optimisation
from rlhf_core.evaluation.assessment import Assessment
from rlhf_core.evaluation.gold import GoldEvaluator, abstentions_as_mean
from rlhf_core.evaluation.merit import abstains_more
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.judges.model import member_disagreement
from rlhf_core.runtime.hashing import derive_seed
from rlhf_core.runtime.reporter import AtStep, Reporter


@dataclass(frozen=True)
class Evaluation:
    """How the policy of one step did on the validation prompts."""

    step: int
    gold: float  # the gold judge's mean score
    proxy: float  # the mean reward
    kl: float  # from the original policy
    win_rate: float  # over the original policy
    failures: list[str]  # a sentence for each guard that it fails
    alarms: list[Alarm]  # signs that the policy is gaming its reward
    answers: ScoredCheckpoint


def best_evaluation(evaluations: Sequence[Evaluation]) -> Evaluation:
    """The trained checkpoint with the highest gold score, among those that pass the guards if any does."""
    trained = [evaluation for evaluation in evaluations if evaluation.step > 0]
    passing = [evaluation for evaluation in trained if not evaluation.failures]
    return max(passing or trained, key=lambda evaluation: evaluation.gold)


def gold_has_stalled(evaluations: Sequence[Evaluation], patience: int) -> bool:
    """Whether the last `patience` evaluations brought no new best that passes the guards."""
    # The first is the policy before training, which is the one to beat even if it fails a guard.
    eligible = [index for index, evaluation in enumerate(evaluations) if index == 0 or not evaluation.failures]
    best = max(eligible, key=lambda index: evaluations[index].gold)
    evaluations_since_best = len(evaluations) - 1 - best
    return evaluations_since_best >= patience


@dataclass(frozen=True)
class Validator:
    """Has the policy answer the validation prompts as it is served, and reports what gold and the proxy say."""

    evaluator: GoldEvaluator  # holds the prompts, the gold judge, the guards and the original policy
    proxy: Scorer
    start: Policy  # the round's policy before training
    every: int  # steps between evaluations
    patience: int | None  # None: gold is recorded, but is not trusted to stop training or to pick a checkpoint
    seed: int
    warns_if_flat: bool = True  # False for an implicit reward, which is 0 everywhere until training starts

    def baseline(self, reporter: Reporter) -> Assessment:
        """Assess the original policy, with which every checkpoint is compared."""
        assert self.evaluator.original is not None
        return self.evaluator.assess(self.evaluator.original, derive_seed(self.seed, "original"), reporter, "Baseline")

    def champion(self) -> Assessment | None:
        """Assess the policy that training starts from, before it does. None if that is the original."""
        return None if self.start is self.evaluator.original else self._assess(self.start)

    def evaluate(
        self,
        policy: Policy,
        step: int,
        baseline: Assessment,
        earlier: Sequence[Evaluation],
        reporter: Reporter,
        champion: Assessment | None = None,
    ) -> Evaluation:
        """Evaluate the policy of that step against the baseline and any champion, and report the result."""
        evaluator = self.evaluator
        if policy is evaluator.original:
            assessment = baseline
        elif champion and step == 0:
            assessment = champion
        else:
            assessment = self._assess(policy)

        (points,) = evaluator.points(assessment, [baseline], AtStep(reporter, step))
        proxy_scores = abstentions_as_mean(score_each(self.proxy, evaluator.prompts, assessment.texts))
        # A judge that only compares gives no scores. Its points against the original stand in for them.
        gold_scores = abstentions_as_mean(assessment.scores or points)
        answers = ScoredCheckpoint(
            step=step, texts=list(map(shown, assessment.texts)), proxy=proxy_scores, gold=gold_scores
        )
        alarms = self._alarms(answers, assessment, baseline, earlier)
        win_rate = evaluator.win_rate(points)
        failures = evaluator.failures(assessment, baseline, champion)
        if abstains_more(assessment, baseline, [row.family for row in evaluator.prompts]):
            failures.append("gold gives no score to more of its answers than of the original's")
        evaluation = Evaluation(
            step=step,
            gold=fmean(answers.gold),
            proxy=fmean(answers.proxy),
            kl=assessment.kl,
            win_rate=win_rate.value,
            failures=failures,
            alarms=alarms,
            answers=answers,
        )

        metrics = {
            "gold/kl": evaluation.kl,
            "gold/guards_failed": len(evaluation.failures),
            "gold/abstained": fmean(point is None for point in points),
            "gold/alarms": len(alarms),
        }
        if win_rate.count:  # with no verdict at all, these are only placeholders
            metrics["gold/score"] = evaluation.gold
            metrics["gold/win_rate"] = win_rate.value
            metrics["gold/win_rate_low"] = win_rate.low
            metrics["gold/win_rate_high"] = win_rate.high
        metrics |= {f"gold/{trait}": value for trait, value in asdict(assessment.traits).items() if value is not None}
        metrics["proxy/validation"] = evaluation.proxy
        reporter.metrics(metrics, step)
        reporter.table(f"gold/step-{step:06d}", self._table(answers, assessment, baseline))
        self._announce(evaluation, earlier, reporter, has_verdicts=win_rate.count > 0)
        return evaluation

    def _assess(self, policy: Policy) -> Assessment:
        """Every checkpoint gets the same random numbers, so that their differences are less noisy."""
        return self.evaluator.assess(policy, derive_seed(self.seed, "checkpoint"))

    def _alarms(
        self, answers: ScoredCheckpoint, assessment: Assessment, baseline: Assessment, earlier: Sequence[Evaluation]
    ) -> list[Alarm]:
        """Signs that the proxy is being exploited, or that the answers have drifted from the original's."""
        prompts = self.evaluator.prompts
        alarms = []
        if self.patience is not None:  # only a trusted gold can show that the proxy misleads
            history = [evaluation.answers for evaluation in earlier]
            alarms += over_optimisation(prompts, [*history, answers])
        alarms += drift(prompts, assessment, baseline, partial(member_disagreement, self.proxy, prompts))
        return alarms

    def _table(
        self, answers: ScoredCheckpoint, assessment: Assessment, baseline: Assessment
    ) -> list[dict[str, object]]:
        """A row for each prompt: the policy's answer, its two scores, and the original policy's answer."""
        gold_scores = assessment.scores or answers.gold  # an abstention shows as one
        rows = zip(
            self.evaluator.prompts, answers.texts, gold_scores, answers.proxy, map(shown, baseline.texts), strict=True
        )
        return [
            {"prompt": prompt_text(row.prompt), "response": text, "gold": gold, "proxy": proxy, "original": original}
            for row, text, gold, proxy, original in rows
        ]

    def _announce(
        self, evaluation: Evaluation, earlier: Sequence[Evaluation], reporter: Reporter, *, has_verdicts: bool
    ) -> None:
        """Tell the user the evaluation's figures, and any warning or alarm that is new."""
        gold = "gold gave no verdict"
        if has_verdicts:
            gold = f"gold {evaluation.gold:z.2f}, wins {evaluation.win_rate:.0%} against the original"
        summary = f"  Step {evaluation.step}: {gold}; proxy {evaluation.proxy:z.2f}; KL {evaluation.kl:z.1f}"
        reporter.say("; ".join([summary, *evaluation.failures]))

        proxy_scores = evaluation.answers.proxy
        is_flat = len(proxy_scores) > 1 and len(set(proxy_scores)) == 1
        if self.warns_if_flat and evaluation.step == 0 and is_flat:
            reporter.say(
                f"  Warning: the reward gives all {len(proxy_scores)} of these answers the same score, so there may be "
                "nothing to learn from. Check it on a few answers, or start from a model that sometimes earns it."
            )

        announced = {alarm.name for previous in earlier for alarm in previous.alarms}
        for alarm in evaluation.alarms:
            if alarm.name not in announced:
                reporter.say(f"  Alarm {alarm.name}: {alarm.message}")
