"""One trial call to each hosted judge, so that a wrong key, model or setting shows before any time is spent."""

from rlhf_core.judges.registry import reviser_identity, try_judge, try_reviser
from rlhf_core.rounds.setup import Setup


def try_hosted_judges(setup: Setup) -> None:
    """Raise if a hosted judge or reviser can never answer. A round that is run again makes no new call."""
    recipe = setup.recipe
    labeller = recipe.collect.judge if recipe.collect else None
    bonus = recipe.reward.bonus.judge if recipe.reward.bonus else None
    suite_judges = [suite.judge for suite in recipe.gold.suites.values()]
    for settings in (labeller, recipe.reward.judge, bonus, recipe.gold_judge, *suite_judges):
        if settings is not None and settings.asks_a_language_model:
            try_judge(settings, setup.judge_context(setup.identify(settings).identity))
    if recipe.revise:
        try_reviser(recipe.revise, setup.judge_context(reviser_identity(recipe.revise, setup.catalog)))
