"""Checking that a round can work, and estimating how long it will take. Nothing here is stored."""

from dataclasses import replace

from rlhf_core.checks import rendering, start
from rlhf_core.planning import countdown, room
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.versions.bases import have_one_base
from rlhf_pipeline.artifacts.versions.data import load_comparisons, load_split
from rlhf_pipeline.tasks.start import start_sample
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.retries import stage_task


@stage_task
def check_rendering(context: RoundContext, prompts: str, base: str) -> None:
    split = load_split(context.registry, prompts)
    rendering.check_rendering(context.setup, base, [row.prompt for row in split.prompts])


@stage_task
def try_hosted_judges(context: RoundContext) -> None:
    start.try_hosted_judges(context.setup)


@stage_task
def check_fit(context: RoundContext, prompts: str, policy: str) -> RoundContext:
    """The round, with the savings that it needs to fit this machine."""
    pool = load_split(context.registry, prompts).pool("train")
    champion = context.ledger.champion()
    is_trained = champion not in (entry.original for entry in context.ledger.rounds())
    builds_on_champion = champion and is_trained and have_one_base(context.registry, champion, policy)
    first_round = context.recipe.optimize.start == "original" or not builds_on_champion
    recipe = room.fit_to_machine(context.setup, policy, pool, context.work_folder, first_round=first_round)
    return replace(context, recipe=recipe)


@stage_task
def check_start(context: RoundContext, refs: RoundRefs) -> None:
    """Find what would ruin the round before time is spent on it: too low a cap, or a judge that does not work."""
    sample = start_sample(context, refs)
    start.check_length_cap(context.setup, sample)
    if context.recipe.gold_judge:
        for side in ("validation", "test"):
            for model, count in context.unseen_prompts(refs, side).ruled_out.items():
                say(f"  {count:,} {side} prompts are left out: {model} was trained on them.")
    start.try_judges_and_texts(context.setup, refs, context.load_split(refs), sample)


@stage_task
def start_countdown(context: RoundContext, refs: RoundRefs, imported: list[str]) -> countdown.Countdown:
    sample = start_sample(context, refs)
    earlier = context.last_preferences()
    stored = [earlier] if earlier else imported
    comparisons = [comparison for ref in stored for comparison in load_comparisons(context.registry, ref)]
    entry = context.ledger.rounds()[-1]
    results = {"collect": entry.preferences, "train-reward": entry.reward_run_id, "optimize": entry.policy}
    done = [stage for stage, result in results.items() if result]  # by a round that is resumed
    return countdown.make_countdown(context.setup, refs, context.load_split(refs), sample, comparisons, done)
