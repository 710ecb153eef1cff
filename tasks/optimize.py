"""RL against the round's reward, watched by gold."""

from rlhf_core.data.splits import Split, across_families
from rlhf_core.evaluation.gold import Examiner
from rlhf_core.judges.base import Scorer
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.settings import HumanJudge, ModelJudge
from rlhf_core.models.hardware import Hardware
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.critic import Critic
from rlhf_core.policy.loop import train
from rlhf_core.policy.ppo import PPO
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.validation import Validator
from rlhf_pipeline.artifacts.reporter import checkpoint_name
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import identify, load_judge, load_scorer
from rlhf_pipeline.tasks.policies import load_policy
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import Stage, stage_task


@stage_task
def optimize_policy(job: Job, basis: Basis, reward: str | None, holdout: str | None) -> str:
    """`reward` is None when the recipe's `reward.judge` is used directly."""
    recipe, gold = job.recipe, resolve_gold(job, holdout)
    if gold and isinstance(gold.judge.settings, HumanJudge):
        gold = None  # people decide the promotion, and are not asked during training
    scorer = ModelJudge(model=reward) if reward else recipe.reward.judge
    assert scorer is not None
    proxy = identify(job.registry, scorer)
    settings = recipe.model_dump(
        mode="json", include={"optimize", "policy", "gold", "seed"}, exclude={"gold": {"judge"}}
    )
    settings["gold"]["validation_prompts"] = recipe.gold.validation_prompts or settings["gold"]["prompts"]
    del settings["gold"]["prompts"]  # the size of the test is no reason to train again
    settings |= {"precision": recipe.hardware.precision, "gold_trusted": bool(gold and not gold.failures)}
    inputs = {"start": basis.start, "original": basis.original, "prompts": basis.prompts, "reward": proxy.identity}
    stage = Stage(job, "optimize", settings, inputs | ({"gold": gold.judge.identity} if gold else {}), "policy")
    if ref := stage.reusable():
        return ref
    with stage.open() as work:
        hardware, split = Hardware(recipe.hardware), load_split(job.registry, basis.prompts)
        versions = {"start_policy": basis.start, "original_policy": basis.original, "reward": proxy.identity}
        ppo = _ppo(job, basis, split, load_scorer(job.registry, scorer, hardware), hardware, versions)
        if gold and gold.failures:
            work.reporter.say("  The gold judge failed the gate: it is logged, but stops, picks and promotes nothing.")
        checkpoints = Checkpoints(work.folder)
        validator = _validator(job, ppo, split, gold) if gold else None
        progress = train(ppo, recipe.optimize, validator, checkpoints, work.reporter)
        best = progress.best_step
        work.reporter.say(f"  Stopped after step {progress.step}: {progress.stopped}. The candidate is step {best}.")
        kl = next((e.kl for e in progress.evaluations if e.step == best), work.run.history("policy/kl")[best])
        details = {"step": best, "steps": progress.step, "stopped": progress.stopped, "kl": kl}
        return work.publish(details, work.run.store_model(checkpoint_name(best), checkpoints.policy_folder(best), best))


def _ppo(job: Job, basis: Basis, split: Split, proxy: Scorer, hardware: Hardware, versions: dict[str, str]) -> PPO:
    settings = job.recipe.optimize
    policy = load_policy(job, basis.start, hardware, trainable=True)
    original = load_policy(job, basis.original, hardware)
    start = original if basis.start == basis.original else None
    if start is None and (settings.kl_budget is not None or settings.kl.reference == "start"):
        start = load_policy(job, basis.start, hardware)
    source = RolloutSource(policy, Anchors(original, start), proxy, split.pool("train"), settings, job.seed("optimize"))
    reward_model = proxy.model if isinstance(proxy, ModelScorer) else None
    return PPO(source, Critic.create(policy, reward_model, shared=settings.critic.kind == "shared"), versions)


def _validator(job: Job, ppo: PPO, split: Split, gold: Gold) -> Validator:
    settings, anchors = job.recipe.gold, ppo.source.anchors
    prompts = across_families(split.pool("validation"), settings.validation_prompts or settings.prompts)
    judge = load_judge(job, gold.judge, ppo.policy.hardware, "gold")
    examiner = Examiner(prompts, judge, anchors.original, settings.guards, job.recipe.optimize.max_kl)
    patience = None if gold.failures else settings.patience
    start = anchors.start or ppo.policy
    return Validator(examiner, ppo.source.reward, start, settings.every, patience, job.seed("validation"))
