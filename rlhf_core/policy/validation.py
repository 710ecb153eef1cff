"""Gold evaluation during training: which checkpoint is best, and when to stop."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean

from rlhf_core.data.records import prompt_text
from rlhf_core.evaluation.alarms import Alarm, Judged, drift, over_optimisation
from rlhf_core.evaluation.gold import Assessment, Examiner, abstentions_as_mean
from rlhf_core.generation.policy import Policy
from rlhf_core.hashing import derive_seed
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.judges.model import member_disagreement
from rlhf_core.reporter import AtStep, Reporter


@dataclass(frozen=True)
class Evaluation:
    step: int
    gold: float
    proxy: float
    kl: float
    win_rate: float  # over the original policy
    failures: list[str]
    alarms: list[Alarm]
    answers: Judged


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
    warns_if_flat: bool = True  # False for an implicit reward, which is 0 everywhere until training starts

    def baseline(self, reporter: Reporter) -> Assessment:
        return self.examiner.assess(self.examiner.original, derive_seed(self.seed, "original"), reporter, "Baseline")

    def evaluate(
        self, policy: Policy, step: int, baseline: Assessment, earlier: Sequence[Evaluation], reporter: Reporter
    ) -> Evaluation:
        # Every checkpoint gets the same random numbers, so that their differences are less noisy.
        examiner, prompts = self.examiner, self.examiner.prompts
        own = baseline if policy is examiner.original else examiner.assess(policy, derive_seed(self.seed, "checkpoint"))
        (won,) = examiner.points(own, [baseline], AtStep(reporter, step))
        judged = Judged(
            step, own.texts, score_each(self.proxy, prompts, own.texts), own.scores or abstentions_as_mean(won)
        )
        alarms = (
            over_optimisation(prompts, [*(e.answers for e in earlier), judged]) if self.patience is not None else []
        )
        alarms += drift(prompts, own, baseline, partial(member_disagreement, self.proxy, prompts))
        wins, failures = examiner.win_rate(won), examiner.failures(own, baseline)
        result = Evaluation(step, fmean(judged.gold), fmean(judged.proxy), own.kl, wins.value, failures, alarms, judged)
        values = {"score": result.gold, "win_rate": wins.value, "win_rate_low": wins.low, "win_rate_high": wins.high}
        values |= {"kl": own.kl, "guards_failed": len(failures), "alarms": len(alarms), **asdict(own.traits)}
        reporter.metrics({f"gold/{name}": x for name, x in values.items()} | {"proxy/validation": result.proxy}, step)
        self._show(result, baseline, earlier, reporter)
        return result

    def _show(
        self, result: Evaluation, baseline: Assessment, earlier: Sequence[Evaluation], reporter: Reporter
    ) -> None:
        own = result.answers
        columns = zip(self.examiner.prompts, own.texts, own.gold, own.proxy, baseline.texts, strict=True)
        reporter.table(
            f"gold/step-{result.step:06d}",
            [
                {"prompt": prompt_text(row.prompt), "response": text, "gold": gold, "proxy": score, "original": before}
                for row, text, gold, score, before in columns
            ],
        )
        guards = f"; {'; '.join(result.failures)}" if result.failures else ""
        reporter.say(
            f"  Step {result.step}: gold {result.gold:z.2f}, wins {result.win_rate:.0%} against the original; "
            f"proxy {result.proxy:z.2f}; KL {result.kl:z.1f}{guards}"
        )
        if self.warns_if_flat and result.step == 0 and len(own.proxy) > 1 and len(set(own.proxy)) == 1:
            reporter.say(
                f"  Warning: the reward gives all {len(own.proxy)} of these answers the same score, so there may be "
                "nothing to learn from. Check it on a few answers, or start from a model that sometimes earns it."
            )
        known = {alarm.name for evaluation in earlier for alarm in evaluation.alarms}
        for alarm in result.alarms:
            if alarm.name not in known:
                reporter.say(f"  Alarm {alarm.name}: {alarm.message}")
