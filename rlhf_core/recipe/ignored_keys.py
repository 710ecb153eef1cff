"""Finding the keys that a recipe sets and that nothing will read, so that none is ignored in silence."""

from collections.abc import Iterable

from rlhf_core.recipe import Recipe
from rlhf_core.reward.settings import RewardTraining

SCORING_KEYS = ("format", "max_length", "sees_reasoning")  # a reward model reads these even if it is not trained here
VOTE_LOSS_KEYS = ("centring", "loss", "margin", "label_smoothing", "debias_length", "harden", "calibrate")


def ignored_key_notes(recipe: Recipe) -> list[str]:
    """A sentence for each group of keys that the recipe sets to no effect."""
    notes = [recipe.optimize.unused_keys_note]

    def check(section: str, keys: Iterable[str], *, is_ignored: bool, because: str) -> None:
        given = [f"`{section}.{key}`" for key in keys if recipe.sets(f"{section}.{key}")]
        if is_ignored and given:
            notes.append(f"Nothing reads {', '.join(given)}, since {because}.")

    reward = recipe.reward
    optimize = recipe.optimize
    gold = recipe.gold_judge
    trains_gold = gold is not None and gold.is_trained_in_round
    trains_reward = reward.trains_a_model and optimize.needs_reward

    training_keys = [key for key in RewardTraining.model_fields if not (reward.existing and key in SCORING_KEYS)]
    check("reward", training_keys, is_ignored=not (trains_reward or trains_gold), because="no reward model is trained")
    is_process_model = reward.kind == "process" and not trains_gold
    check("reward", VOTE_LOSS_KEYS, is_ignored=is_process_model, because="a process model learns from no votes")
    is_pairwise_model = reward.kind == "pairwise" and not trains_gold
    check("reward", ["harden"], is_ignored=is_pairwise_model, because="a pairwise model is not hardened")
    check("reward", ["label"], is_ignored=not reward.existing, because="there is no `reward.from`")
    check("reward", ["members"], is_ignored=reward.ensemble == 1, because="`reward.ensemble` is 1")
    weighs_uncertainty = reward.combine in ("mean-std", "mean-variance")
    check("reward", ["uncertainty_weight"], is_ignored=not weighs_uncertainty, because=f"`combine` is {reward.combine}")

    has_fixed_beta = optimize.method.pays_for_kl and optimize.kl.target is None
    check("optimize", ["kl.horizon"], is_ignored=has_fixed_beta, because="there is no `optimize.kl.target`")
    chooses_at_random = recipe.collect is not None and recipe.collect.choose == "random"
    check("collect", ["oversample"], is_ignored=chooses_at_random, because="`collect.choose` is random")
    check("split", ["judge"], is_ignored=not trains_gold, because="gold is not a `holdout` judge")
    check("gold", type(recipe.gold).model_fields, is_ignored=gold is None, because="there is no `gold.judge`")
    generator = recipe.hardware.generator
    has_no_server = not recipe.hardware.uses_a_server
    check("hardware", ["server"], is_ignored=has_no_server, because=f"`hardware.generator` is {generator}")
    return [note for note in notes if note]
