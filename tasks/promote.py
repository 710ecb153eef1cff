"""Testing the candidate against the champion."""

from dataclasses import asdict, replace
from typing import Any

from rlhf_core.evaluation.benchmarks import task_identity
from rlhf_core.rounds.decision import Decision
from rlhf_core.rounds.matches import PromotionInput
from rlhf_core.runtime.console import say
from rlhf_core.stages import promote
from rlhf_pipeline.tasks.benchmark import score_benchmarks
from rlhf_pipeline.tasks.reward import load_gold, proxy_settings
from rlhf_pipeline.tasks.wiring.cache_keys import (
    generator_settings,
    gold_test_settings,
    guard_inputs,
    in_one_role,
    rival_inputs,
)
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def judge_candidate(
    context: RoundContext, refs: RoundRefs, candidate: str, reward: str | None, holdout: str | None
) -> Decision:
    recipe = context.recipe
    position, reuses = context.ledger.test_prompts_used()
    gold = load_gold(context, holdout)
    if gold is None:
        return promote.undecided(context.registry.get(candidate).origin.details["kl"], position, reuses)
    pool = context.unseen_prompts(refs, "test", reward)
    benchmarks = score_benchmarks(context, [refs.original, refs.champion, candidate]) if recipe.gold.benchmarks else {}

    def work(stage: OpenStage) -> dict[str, Any]:
        given = PromotionInput(
            candidate=candidate,
            policies=refs,
            gold=gold,
            proxy=proxy_settings(context, reward) if recipe.optimize.needs_reward else None,
            split=context.load_split(refs),
            pool=pool.prompts,
            most_prompts=context.most_test_prompts,
            attempt=context.ledger.attempts_on(refs.champion) + 1,
            position=position,
            reuses=reuses,
            seed_name=context.test_seed_name,
            benchmarks=benchmarks,
        )
        result = promote.judge_candidate(context.setup, given, stage)
        return {
            "round": asdict(replace(result.decision, test_run_id=stage.run.id)),
            "samples": result.samples,
            "evidence": result.evidence.model_dump(mode="json"),
            "judge": gold.judge.name,
        }

    gold_settings = gold_test_settings(recipe)
    if context.most_test_prompts > recipe.gold.prompts:
        gold_settings["max_prompts"] = context.most_test_prompts
    settings = {"gold": gold_settings, "seed": recipe.seed, "used": {"test_position": position, "test_reuses": reuses}}
    settings |= {"sampling": context.setup.sampling.model_dump(mode="json")} | generator_settings(recipe)
    inputs = {"candidate": candidate, "champion": refs.champion, "original": refs.original, "prompts": refs.prompts}
    inputs["gold"] = gold.judge.identity
    inputs |= guard_inputs(context.setup.catalog, recipe) | in_one_role("unseen_by", list(pool.ruled_out))
    inputs |= rival_inputs(context.setup.catalog, recipe.gold.rivals)
    inputs |= {f"task_{name}": task_identity(name, task) for name, task in recipe.gold.benchmarks.items()}
    stored = Stage(context, "test", settings, inputs).result(work)
    if stored.is_reused:
        say("Test: unchanged")
    return Decision(**stored.values["round"])
