"""Reward models: the one that is optimised, and the `holdout` judge."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from rlhf_core.console import say
from rlhf_core.data.records import Comparison
from rlhf_core.data.splits import UNTRAINED, Split
from rlhf_core.errors import GateError, InputError
from rlhf_core.evaluation.gate import REMEDY, gate_failures
from rlhf_core.evaluation.reward_report import RewardReport, evaluate_scorer
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.settings import HoldoutJudge
from rlhf_core.models.hardware import Hardware
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.training import train_reward_model
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.policies import probe
from rlhf_pipeline.tasks.preferences import load_comparisons
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task


@stage_task
def train_reward(job: Job, basis: Basis, preferences: str) -> str:
    return _train(job, basis, preferences, job.recipe.reward.model, for_judge=False)


@stage_task
def train_gold_judge(job: Job, basis: Basis, preferences: str) -> str:
    judge = job.recipe.gold_judge
    assert isinstance(judge, HoldoutJudge)
    return _train(job, basis, preferences, judge.model or job.recipe.reward.model, for_judge=True)


def _train(job: Job, basis: Basis, preferences: str, base: str | None, *, for_judge: bool) -> str:
    recipe, training = job.recipe, job.recipe.reward.training().model_copy(update={"model": base})
    source = resolve_model(job.registry, base or basis.original)
    share = _judges_share(job)
    title, part = ("train the gold judge", "gold") if for_judge else ("train the reward model", None)
    settings = {"reward": training.model_dump(), "judge_share": share}
    stage = _stage(job, basis, title, settings, {"base": source.identity, "preferences": preferences}, part)
    if ref := stage.reusable():
        return ref
    split, comparisons = load_split(job.registry, basis.prompts), load_comparisons(job.registry, preferences)
    own = [c for c in split.select(comparisons, "train") if split.is_judges(c.prompt, share) == for_judge]
    unseen = split.select(comparisons, *UNTRAINED)
    with stage.open() as work:
        work.reporter.say(f"  {len(own):,} comparisons to train on and {len(unseen):,} to measure on.")
        scoring, seed = Scoring(training.format, training.max_length), job.seed(title)
        model = RewardModel.from_base(source, scoring, Hardware(recipe.hardware), seed)
        train_reward_model(model, own, training, seed, work.folder, work.reporter)
        return _finish(job, basis, work, model, {"report": _measure(work, model, split, unseen)})


def _judges_share(job: Job) -> float:
    if not isinstance(job.recipe.gold_judge, HoldoutJudge):
        return 0.0
    return job.recipe.split.judge if job.recipe.reward.is_trained else 1.0


@stage_task
def adopt_reward(job: Job, basis: Basis, model: str, preferences: str | None) -> str:
    """An existing reward model: normalised like a trained one, and measured if there are votes that it can face."""
    settings, source = job.recipe.reward, resolve_model(job.registry, model)
    options = {"from": model, **settings.model_dump(include={"label", "format", "max_length"})}
    inputs = {"base": source.identity} | ({"preferences": preferences} if preferences else {})
    stage = _stage(job, basis, "adopt the reward model", {"reward": options}, inputs)
    if ref := stage.reusable():
        return ref
    loaded = RewardModel.load(
        source, Hardware(job.recipe.hardware), settings.label, settings.format, settings.max_length
    )
    with stage.open() as work:
        details = {}
        if preferences:
            split = load_split(job.registry, basis.prompts)
            unseen = split.select(load_comparisons(job.registry, preferences), *UNTRAINED)
            if is_reference(model):
                own = load_split(job.registry, job.registry.get(model).origin.inputs["prompts"])
                unseen = [c for c in unseen if c.prompt not in own or own[c.prompt].side != "train"]
            else:
                work.reporter.say("  What it was trained on is not known. If on these votes, its accuracy flatters it.")
            details["report"] = _measure(work, loaded, split, unseen)
        elif is_reference(model) and "report" in (known := job.registry.get(model).origin.details):
            details["report"] = known["report"]
        return _finish(job, basis, work, loaded, details)


def _stage(
    job: Job, basis: Basis, title: str, settings: dict[str, Any], inputs: dict[str, str], part: str | None = None
) -> Stage:
    probe(job, basis)  # a stage of its own, so it comes before this one opens
    recipe = job.recipe
    shared: dict[str, Any] = {"seed": recipe.seed, "precision": recipe.hardware.precision}
    shared["sampling"] = recipe.sampling.model_dump(mode="json")
    inputs = inputs | {"prompts": basis.prompts, "normalised_on": basis.start}
    return Stage(job, title, settings | shared, inputs, "reward", part)


def _measure(work: OpenStage, model: RewardModel, split: Split, unseen: Sequence[Comparison]) -> dict[str, Any] | None:
    report = evaluate_scorer(
        ModelScorer(model, raw=True), unseen, [split[c.prompt].family for c in unseen], work.reporter
    )
    if report is not None:
        work.reporter.metrics(report.metrics())
        work.reporter.say(f"  {report}")
    return asdict(report) if report else None


def _finish(job: Job, basis: Basis, work: OpenStage, model: RewardModel, details: dict[str, Any]) -> str:
    sample = probe(job, basis)
    model.normalise([row.prompt for row in sample.prompts], sample.answers)
    model.save(work.output)
    return work.publish(details)


def stored_report(job: Job, reward: str) -> RewardReport | None:
    report = job.registry.get(reward, "reward").origin.details.get("report")
    return TypeAdapter(RewardReport).validate_python(report) if report else None


def require_same_sides(job: Job, reward: str, prompts: str) -> None:
    """A reward model from before the split was redrawn has seen what are now gold's prompts."""
    trained_on = load_split(job.registry, job.registry.get(reward).origin.inputs["prompts"])
    now = load_split(job.registry, prompts)
    if any(row.side == "train" and row.prompt in now and now[row.prompt].side != "train" for row in trained_on.prompts):
        raise InputError(f"{reward} was trained on prompts that {prompts} holds back. Run `rlhf train-reward` again.")


def failures_at_gate(job: Job, reward: str) -> list[str]:
    """From the stored report, so that a change to the gate retrains nothing."""
    if "report" not in job.registry.get(reward, "reward").origin.details:
        say(f"Gate: there are no preferences on which to measure {reward}, so it is taken on trust.")
        return []
    return gate_failures(stored_report(job, reward), job.recipe.reward.gate)


@stage_task
def gate(job: Job, reward: str) -> None:
    failures = "; ".join(failures_at_gate(job, reward))
    if failures and job.recipe.reward.gate.enabled:
        reason = f"The gate refused {reward}: {failures}."
        job.ledger.record(job.round, outcome="gate_refused", reason=reason)
        raise GateError(f"{reason} {REMEDY}")
    job.ledger.record(job.round, outcome="open", reason=None)
    say(f"Gate: off. It would have refused {reward}: {failures}." if failures else "Gate: passed.")
