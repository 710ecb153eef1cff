"""The training loop: step, evaluate, checkpoint, stop."""

from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.kl import limit_reached
from rlhf_core.policy.objective import Objective, Step
from rlhf_core.policy.rollout import timed
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.validation import Validator, best_evaluation, gold_has_stalled
from rlhf_core.reporter import SILENT, Reporter


def train(
    objective: Objective,
    settings: OptimizeSettings,
    validator: Validator | None,
    checkpoints: Checkpoints,
    reporter: Reporter = SILENT,
) -> Progress:
    """Train until a stop, from the newest checkpoint if there is one. The result names the best step."""
    progress = _resume(objective, checkpoints, reporter) or _begin(validator, reporter)
    reporter.progress("Training", progress.step, settings.steps)
    group = objective.policy.hardware.group
    while not progress.stopped:
        progress.step = number = progress.step + 1
        timings: dict[str, float] = {}
        with timed(timings, "step"):
            step = objective.step(number)
        reporter.metrics(step.metrics | timings, number)
        if step.audit:
            reporter.table(f"rollouts/step-{number:06d}", step.audit)

        progress.stopped = limit_reached(step.metrics, settings)
        if number == settings.steps:
            progress.stopped = "all steps are done"
        progress.stopped, evaluated = group.agree(progress.stopped), False
        if validator and (progress.stopped or (number % validator.every == 0 and number > settings.warmup_steps)):
            _evaluate(objective, validator, progress, reporter)
            if not progress.stopped and "policy/kl" not in step.metrics:  # gold's is then the only measure of it
                first, last = progress.evaluations[0].kl, progress.evaluations[-1].kl
                progress.stopped = limit_reached({"policy/kl": last, "policy/kl_to_start": last - first}, settings)
            progress.stopped, evaluated = group.agree(progress.stopped), True
        if validator is None or validator.patience is None:
            progress.best_step = number
        if evaluated or progress.stopped or number % settings.checkpoint_every == 0:
            checkpoints.save(objective, progress)
            reporter.checkpoint(number, checkpoints.policy_folder(number))
            reporter.saved()
        reporter.progress("Training", settings.steps if progress.stopped else number, settings.steps, _detail(step))
    return progress


def _detail(step: Step) -> str:
    shown = {"proxy": "proxy/reward", "KL": "policy/kl"} if "proxy/reward" in step.metrics else {"loss": "policy/loss"}
    return ", ".join(f"{label} {step.metrics[name]:z.2f}" for label, name in shown.items() if name in step.metrics)


def _resume(objective: Objective, checkpoints: Checkpoints, reporter: Reporter) -> Progress | None:
    progress = checkpoints.restore(objective)
    if progress is not None:
        reporter.say(f"  Resuming after step {progress.step}.")
        # The run may have died between saving this checkpoint and reporting it.
        reporter.checkpoint(progress.step, checkpoints.policy_folder(progress.step))
    return progress


def _begin(validator: Validator | None, reporter: Reporter) -> Progress:
    if validator is None:
        return Progress()
    baseline = validator.baseline(reporter)
    return Progress(baseline=baseline, evaluations=[validator.evaluate(validator.start, 0, baseline, [], reporter)])


def _evaluate(objective: Objective, validator: Validator, progress: Progress, reporter: Reporter) -> None:
    assert progress.baseline is not None
    timings: dict[str, float] = {}
    with timed(timings, "gold"):
        found = validator.evaluate(objective.policy, progress.step, progress.baseline, progress.evaluations, reporter)
    progress.evaluations.append(found)
    reporter.metrics(timings, progress.step)
    if validator.patience is not None:
        progress.best_step = best_evaluation(progress.evaluations).step
        if not progress.stopped and gold_has_stalled(progress.evaluations, validator.patience):
            progress.stopped = f"gold has not improved in {validator.patience} evaluation(s)"
