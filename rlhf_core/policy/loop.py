"""The training loop that every algorithm shares: take a step, evaluate, save a checkpoint, decide whether to stop.

"Gold" is a judge that training does not learn from. A `Validator` has it evaluate the policy every few steps.
"""

import torch

from rlhf_core.errors import PassingFault
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.objective import Objective, Step
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.tracking import BackgroundReporter, timed
from rlhf_core.policy.validation import Validator, best_evaluation, gold_has_stalled
from rlhf_core.runtime.reporter import SILENT, Reporter


def train(
    objective: Objective,
    settings: OptimizeSettings,
    validator: Validator | None,
    checkpoints: Checkpoints,
    reporter: Reporter = SILENT,
) -> Progress:
    """Train the objective's policy, from the newest checkpoint if there is one. The result names the best step.

    Training stops when all steps are done, when a limit on KL is reached, or when the gold judge, which `validator`
    asks every few steps, sees no more improvement.
    """
    with BackgroundReporter(reporter) as background:
        try:
            return _train(objective, settings, validator, checkpoints, background)
        except (PassingFault, torch.OutOfMemoryError):
            objective.wait_for_background_work()  # a retry must not ask the judge while this run still does
            raise


def _train(
    objective: Objective,
    settings: OptimizeSettings,
    validator: Validator | None,
    checkpoints: Checkpoints,
    reporter: BackgroundReporter,
) -> Progress:
    progress = _resume(objective, checkpoints, reporter) or Progress()
    if validator is not None and progress.baseline is None and not progress.stopped:
        _evaluate_start(validator, progress, reporter)
    reporter.progress("Training", progress.step, settings.steps)
    # With several processes, all follow the first one's decision to stop.
    processes = objective.policy.hardware.group

    while not progress.stopped:
        progress.step += 1
        step = _take_step(objective, progress.step, reporter)
        progress.stopped = processes.broadcast(_reason_to_stop(step, progress.step, settings))

        evaluated = False
        if validator is not None and _is_evaluation_due(validator, progress, settings):
            _evaluate(objective, validator, progress, reporter)
            if not progress.stopped:
                progress.stopped = _reason_to_stop_after_evaluation(step, validator, progress, settings)
            progress.stopped = processes.broadcast(progress.stopped)
            evaluated = True

        if validator is None or validator.patience is None:  # no trusted judge picks a checkpoint, so the last is best
            progress.best_step = progress.step
        if evaluated or progress.stopped or progress.step % settings.checkpoint_every == 0:
            _save(objective, progress, checkpoints, reporter)

        steps_done = settings.steps if progress.stopped else progress.step
        reporter.progress("Training", steps_done, settings.steps, _progress_text(step))
    objective.wait_for_background_work()
    return progress


def _resume(objective: Objective, checkpoints: Checkpoints, reporter: Reporter) -> Progress | None:
    """Restore the newest checkpoint, and return its progress. None if there is no checkpoint."""
    progress = checkpoints.restore(objective)
    if progress is not None:
        objective.policy.weights_changed(progress.step)
        reporter.say(f"  Resuming after step {progress.step}.")
        # The run may have died between saving this checkpoint and reporting it.
        reporter.checkpoint(progress.step, checkpoints.policy_folder(progress.step))
    return progress


def _evaluate_start(validator: Validator, progress: Progress, reporter: Reporter) -> None:
    """Record in `progress` the answers that guards compare with, and the untrained policy's evaluation."""
    progress.baseline = validator.baseline(reporter)
    if progress.step == 0:  # a checkpoint of an older format is evaluated afresh, and is no longer the champion
        progress.champion = validator.champion()
    progress.evaluations = [validator.evaluate(validator.start, 0, progress.baseline, [], reporter, progress.champion)]


def _take_step(objective: Objective, number: int, reporter: Reporter) -> Step:
    """Train on one batch, and report its metrics and its sampled answers."""
    timings: dict[str, float] = {}
    with timed(timings, "step"):
        step = objective.step(number)
        objective.policy.weights_changed(number)
    reporter.metrics(step.metrics | timings, number)
    if step.audit:
        reporter.table(f"rollouts/step-{number:06d}", step.audit)
    return step


def _reason_to_stop(step: Step, number: int, settings: OptimizeSettings) -> str | None:
    """Why training ends with this step, or None if it goes on."""
    if number == settings.steps:
        return "all steps are done"
    kl_to_original = step.metrics.get("policy/kl", 0)
    kl_to_start = step.metrics.get("policy/kl_to_start", 0)
    return kl_limit_reached(kl_to_original, kl_to_start, settings)


def _is_evaluation_due(validator: Validator, progress: Progress, settings: OptimizeSettings) -> bool:
    """Gold evaluates the last step, and every few steps once the policy has begun to learn."""
    if progress.stopped:
        return True
    return progress.step % validator.every == 0 and progress.step > settings.warmup_steps


def _evaluate(objective: Objective, validator: Validator, progress: Progress, reporter: Reporter) -> None:
    """Have gold evaluate the policy, and record the evaluation and the best step so far in `progress`."""
    assert progress.baseline is not None
    timings: dict[str, float] = {}
    objective.wait_for_background_work()
    with timed(timings, "gold"):
        evaluation = validator.evaluate(
            objective.policy, progress.step, progress.baseline, progress.evaluations, reporter, progress.champion
        )
    progress.evaluations.append(evaluation)
    reporter.metrics(timings, progress.step)
    if validator.patience is not None:
        progress.best_step = best_evaluation(progress.evaluations).step


def _reason_to_stop_after_evaluation(
    step: Step, validator: Validator, progress: Progress, settings: OptimizeSettings
) -> str | None:
    """Why the newest evaluation ends training, or None if it goes on."""
    if validator.patience is not None and gold_has_stalled(progress.evaluations, validator.patience):
        return f"gold has not improved in {validator.patience} evaluation(s)"
    if "policy/kl" in step.metrics:
        return None
    # This algorithm does not measure KL, so the limits are checked against the evaluations' measure of it.
    first_kl = progress.evaluations[0].kl
    last_kl = progress.evaluations[-1].kl
    return kl_limit_reached(kl_to_original=last_kl, kl_to_start=last_kl - first_kl, settings=settings)


def _save(objective: Objective, progress: Progress, checkpoints: Checkpoints, reporter: BackgroundReporter) -> None:
    reporter.flush()  # a resumed run does not report these steps again, and saving removes the last checkpoint
    checkpoints.save(objective, progress)
    reporter.checkpoint(progress.step, checkpoints.policy_folder(progress.step))
    reporter.saved()


def _progress_text(step: Step) -> str:
    """The figures beside the progress bar: the reward and KL or, for a method with no reward, the loss."""
    shown = {"loss": "policy/loss"}
    if "proxy/reward" in step.metrics:
        shown = {"proxy": "proxy/reward", "KL": "policy/kl"}
    return ", ".join(f"{label} {step.metrics[name]:z.2f}" for label, name in shown.items() if name in step.metrics)


def kl_limit_reached(kl_to_original: float, kl_to_start: float, settings: OptimizeSettings) -> str | None:
    """Say which limit on KL the policy has reached, or return None. `kl_to_start` is from the round's first policy."""
    if settings.kl_budget is not None and kl_to_start >= settings.kl_budget:
        return f"the round's KL budget of {settings.kl_budget:g} is spent"
    if settings.max_kl is not None and kl_to_original >= settings.max_kl:
        return f"KL from the original policy reached its cap of {settings.max_kl:g}"
    return None
