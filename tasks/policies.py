"""The original policy, and a first look at how the round's starting policy answers."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from rlhf_core.console import say
from rlhf_core.data.splits import SplitPrompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.generation.length_cap import advice_on_cap
from rlhf_core.generation.policy import Policy
from rlhf_core.hashing import generator
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.judges.settings import HoldoutJudge
from rlhf_core.policy.settings import MOST_UNFINISHED, OptimizeSettings
from rlhf_pipeline.artifacts.models import pin_model, resolve_model
from rlhf_pipeline.tasks.allowance import allowance
from rlhf_pipeline.tasks.contest import load_policy, ptx_corpus, retention_text, suite_prompts
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import identify, job_scorer, load_judge
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import Stage, stage_task
from rlhf_pipeline.tasks.unseen import unseen_pool

PROBE_ANSWERS = 128


@stage_task
def store_base(job: Job) -> str:
    """`policy.model`. It is the original policy, unless that is fine-tuned from it."""
    model, finished = job.recipe.policy.model, job.ledger.finished()
    original = job.registry.get(finished[0].original) if finished and finished[0].original else None
    stored = job.registry.get(original.origin.inputs.get("base", original.ref)) if original else None
    # A Hub name or an alias may have moved on since; the stored version is what the rounds were measured against.
    if stored and stored.origin.settings["model"] == model and not Path(model).is_dir():
        return stored.ref
    source = resolve_model(job.registry, model)
    stage = Stage(job, "store the original policy", {"model": model}, {"model": source.identity}, "policy", None, False)
    if stored and stored.origin.key != stage.key:
        raise InputError(
            f"`policy.model` is not the model that '{job.name}' started from ({stored.origin.settings['model']}, "
            f"stored as {stored.ref}). Restore it, or give the recipe a new `name`."
        )
    if ref := stage.reusable():
        return ref
    # What cannot be a policy is refused before it is stored.
    hardware, template = Hardware(job.recipe.hardware), job.recipe.sft is not None
    Policy.load(source, job.recipe.sampling, hardware, template=template).decoder.trunk.require_shardable()
    with stage.open() as work:
        pin_model(source, work.output)
        return work.publish({})


@dataclass(frozen=True)
class Probe:
    """The starting policy's answers to training prompts."""

    prompts: list[SplitPrompt]
    answers: list[str]
    unfinished: float
    format: str
    advice: str = ""  # on a cap that would fit, if most hit this one


def probe(job: Job, basis: Basis) -> Probe:
    """Sampled once in a round, and then read back."""
    pool = load_split(job.registry, basis.prompts).pool("train")
    order = generator(job.seed("probe")).permutation(len(pool))
    rows = [pool[order[index % len(pool)]] for index in range(PROBE_ANSWERS)]
    settings = {"sampling": job.recipe.sampling.model_dump(mode="json"), "seed": job.recipe.seed}
    stage = Stage(job, "sample the starting policy", settings, {"policy": basis.start, "prompts": basis.prompts})
    if (run := stage.reusable_run()) and (result := run.result()):
        return Probe(rows, **result)
    with stage.open() as work:
        policy = load_policy(job, basis.start, Hardware(job.recipe.hardware))
        answers = policy.answer([row.prompt for row in rows], job.seed("probe"))
        found = Probe(rows, [a.text for a in answers], fmean(not a.finished for a in answers), policy.encoder.format)
        if found.unfinished > MOST_UNFINISHED and _answers_end(job, found):
            advice = advice_on_cap(policy, [row.prompt for row in rows], job.seed("cap"))
            found = replace(found, advice=advice)
        work.reporter.metrics({"policy/unfinished": found.unfinished})
        work.reporter.say(f"  {found.unfinished:.0%} of {len(answers)} answers hit the length cap.")
        work.run.store_result({name: value for name, value in vars(found).items() if name != "prompts"})
    return found


def _answers_end(job: Job, start: Probe) -> bool:
    """A plain continuation has no natural end, unless `policy.stop_after` gives it one."""
    return start.format == "chat" or bool(job.recipe.policy.stop_after)


def training_settings(job: Job, start: Probe) -> OptimizeSettings:
    """The recipe's, with the penalty for unfinished answers settled by how the starting policy answers."""
    return job.recipe.optimize.for_start(start.unfinished, answers_end=_answers_end(job, start))


def _check_length_cap(job: Job, start: Probe) -> None:
    given, settled = job.recipe.optimize, training_settings(job, start)
    allowed = MOST_UNFINISHED if given.max_unfinished is None else given.max_unfinished
    if start.unfinished <= allowed or not given.needs_reward:
        return
    problem = f"{start.unfinished:.0%} of the starting policy's answers hit the cap of {given.max_new_tokens} tokens"
    if settled.penalty_for_unfinished(start.format):
        raise InputError(
            f"{problem}, and unfinished answers are penalised, so training would only teach terseness. Raise "
            f"`optimize.max_new_tokens`, or set `optimize.unfinished_penalty` to 0. {start.advice}".strip()
        )
    if given.unfinished_penalty is None and _answers_end(job, start):
        say(f"  {problem}, so the penalty for unfinished answers is off: it would teach terseness. {start.advice}")


@stage_task
def check_start(job: Job, basis: Basis) -> None:
    """Find what would ruin the round before time is spent on it: too low a cap, or a judge that does not work."""
    recipe, found, hardware = job.recipe, probe(job, basis), Hardware(job.recipe.hardware)
    _check_length_cap(job, found)
    for side in ("validation", "test") if recipe.gold_judge else ():
        for model, count in unseen_pool(job, basis, side).seen_by.items():
            say(f"  {count:,} {side} prompts are left out: {model} was trained on them.")
    allowance(job, basis)
    retention_text(recipe)
    for name, suite in recipe.gold.suites.items():
        rows = suite_prompts(recipe, name, load_split(job.registry, basis.prompts))[:4]
        score_each(job_scorer(job, suite.judge, hardware), rows, found.answers[: len(rows)])
    ptx_corpus(recipe, load_split(job.registry, basis.prompts))
    named = [recipe.reward.judge, recipe.reward.bonus and recipe.reward.bonus.judge, recipe.gold_judge]
    judges = [identify(job.registry, own) for own in named if own and not isinstance(own, HoldoutJudge)]
    for judge in {own.identity: own for own in judges}.values():
        if isinstance(loaded := load_judge(job, judge, hardware, "gold"), Scorer):  # a comparer is only loaded
            score_each(loaded, found.prompts[:4], found.answers[:4])
