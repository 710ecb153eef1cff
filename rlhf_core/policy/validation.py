"""Gold evaluation during training: which checkpoint is best, and when to stop."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

from rlhf_core.data.records import prompt_text
from rlhf_core.evaluation.gold import Assessment, Examiner, abstentions_as_ties
from rlhf_core.hashing import derive_seed
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.models.policy import Policy
from rlhf_core.reporter import AtStep, Reporter


@dataclass(frozen=True)
class Evaluation:
    step: int
    gold: float
    proxy: float
    kl: float
    win_rate: float  # over the original policy
    failures: list[str]


def best_evaluation(evaluations: Sequence[Evaluation]) -> Evaluation:
    """The trained checkpoint with the highest gold score, among those that pass the guards if any does."""
    return max((e for e in evaluations if e.step > 0), key=lambda e: (not e.failures, e.gold))


def gold_has_stalled(evaluations: Sequence[Evaluation], patience: int) -> bool:
    """Whether the last `patience` evaluations brought no new best that passes the guards."""
    peak = max(range(len(evaluations)), key=lambda i: (i == 0 or not evaluations[i].failures, evaluations[i].gold))
    return len(evaluations) - 1 - peak >= patience


@dataclass(frozen=True)
class Validator:
    examiner: Examiner
    proxy: Scorer
    start: Policy
    every: int
    patience: int | None  # None: gold is recorded, but is not trusted to stop training or to pick a checkpoint
    seed: int

    def baseline(self, reporter: Reporter) -> Assessment:
        return self.examiner.assess(self.examiner.original, derive_seed(self.seed, "original"), reporter, "Baseline")

    def evaluate(self, policy: Policy, step: int, baseline: Assessment, reporter: Reporter) -> Evaluation:
        # Every checkpoint gets the same random numbers, so that their differences are less noisy.
        examiner = self.examiner
        own = baseline if policy is examiner.original else examiner.assess(policy, derive_seed(self.seed, "checkpoint"))
        proxy = score_each(self.proxy, examiner.prompts, own.texts)
        (won,) = examiner.points(own, [baseline], AtStep(reporter, step))
        wins, golds = examiner.win_rate(won), own.scores or abstentions_as_ties(won)
        result = Evaluation(step, fmean(golds), fmean(proxy), own.kl, wins.value, examiner.failures(own, baseline))
        values = {"score": result.gold, "win_rate": wins.value, "win_rate_low": wins.low, "win_rate_high": wins.high}
        values |= {"kl": own.kl, "guards_failed": len(result.failures), **asdict(own.traits)}
        reporter.metrics({f"gold/{name}": x for name, x in values.items()} | {"proxy/validation": result.proxy}, step)
        columns = zip(examiner.prompts, own.texts, golds, proxy, baseline.texts, strict=True)
        reporter.table(
            f"gold/step-{step:06d}",
            [
                {"prompt": prompt_text(row.prompt), "response": text, "gold": gold, "proxy": score, "original": before}
                for row, text, gold, score, before in columns
            ],
        )
        guards = f"; {'; '.join(result.failures)}" if result.failures else ""
        reporter.say(
            f"  Step {step}: gold {result.gold:.2f}, wins {wins.value:.0%} against the original; "
            f"proxy {result.proxy:.2f}; KL {own.kl:.1f}{guards}"
        )
        return result
