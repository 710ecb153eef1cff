"""Whether a reward model is good enough to optimise against."""

from rlhf_core.evaluation.reward_report import RewardReport
from rlhf_core.evaluation.settings import GateSettings

REMEDY = (
    "Add preferences or raise `collect.prompts`, try another `reward.model`, or look for noise in the labels. "
    "To optimise against it anyway, use `--set reward.gate.enabled=false`."
)


def gate_failures(report: RewardReport | None, settings: GateSettings) -> list[str]:
    """The reasons to refuse, whether or not the gate is enabled."""
    if report is None:
        return ["no held-out pair has a winner, so it cannot be measured"]
    failures = []
    if report.accuracy.low <= 0.5:
        failures.append(f"accuracy {report.accuracy} is not above chance with 95% confidence")
    if settings.min_accuracy is not None and report.accuracy.value < settings.min_accuracy:
        failures.append(f"accuracy {report.accuracy.value:.1%} is below `min_accuracy`, {settings.min_accuracy:.1%}")
    if settings.length_balanced and report.length_balanced is None:
        failures.append("length alone explains every label (if that is meant, set `reward.gate.length_balanced` false)")
    elif settings.length_balanced and report.length_balanced and report.length_balanced.low <= 0.5:
        failures.append(f"length-balanced accuracy {report.length_balanced} is not above chance with 95% confidence")
    return failures
