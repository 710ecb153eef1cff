"""Why a round promoted nothing, read from its own curves, and the settings to try next."""

from rlhf_core.advice import Diagnosis
from rlhf_core.evaluation.guards import failed_guards
from rlhf_core.evaluation.policy_evidence import PolicyEvidence, Training
from rlhf_core.evaluation.promotion import SequentialTest, prompts_needed
from rlhf_core.policy.settings import DPO_RATE
from rlhf_core.recipe import Recipe

BARELY_MOVED = 0.5  # nats an answer
# A lead that did not pass the test is likely, or possibly, real at these p-values.
LIKELY_REAL = 0.05
POSSIBLY_REAL = 0.2
SOME_LEAD = 0.35  # without this much in the test, a rising curve is taken for noise


def diagnose(recipe: Recipe, outcome: str, evidence: PolicyEvidence) -> Diagnosis | None:
    """The likeliest cause. None for a candidate that passed."""
    if outcome == "no_gold":
        return Diagnosis("no_gold", "No judge tested it. Give the recipe a `gold.judge`.", [])
    if outcome == "gold_unreliable":
        message = "The votes are too few or too noisy to train a judge on. Add votes, or give a `gold.judge`."
        return Diagnosis("reward_too_weak", message, _better_reward(recipe))
    if outcome == "guard_failed":
        return _guard(recipe, evidence)
    if outcome != "not_better":
        return None

    training, test = evidence.training, evidence.test
    distance = training.distance if training else evidence.entrants[-1].kl or 0.0
    if distance < BARELY_MOVED and not _leads(test, LIKELY_REAL):
        return _barely_moved(recipe, distance)
    if training and training.passed_over:
        message = f"Gold preferred a checkpoint that a guard refused: {'; '.join(training.passed_over)}."
        return Diagnosis("guard", message, _stay_closer(recipe))
    if test and (_leads(test, LIKELY_REAL) or _too_few_families(test)):
        return _too_few_prompts(recipe, test, evidence.test_ran_short)
    if training and _is_exploited(training):
        message = "The reward was exploited: it kept rising while gold fell. Hold the policy closer, or add votes."
        return Diagnosis("reward_exploited", message, _stay_closer(recipe))
    if training and _is_still_rising(training) and _leads(test, SOME_LEAD):
        return _still_rising(recipe, training)
    if test and _leads(test, POSSIBLY_REAL):
        return _too_few_prompts(recipe, test, evidence.test_ran_short)
    remedy = "It needs more or better votes." if recipe.learns_from_votes else "Check that the two agree."
    message = f"The reward is too weak a guide: the policy moved, and gold did not follow. {remedy}"
    return Diagnosis("reward_too_weak", message, _better_reward(recipe))


def _leads(test: SequentialTest | None, p_value: float) -> bool:
    return test is not None and test.signs.wins > test.signs.losses and test.signs.p_value <= p_value


def _too_few_families(test: SequentialTest) -> bool:
    return test.signs.wins > test.signs.losses and test.signs.leaning_families < test.families_needed


def _gold_curve(training: Training) -> list[float]:
    return [point.gold for point in training.points if point.gold is not None]


def _is_exploited(training: Training) -> bool:
    return any(raised.alarm.name == "over_optimisation" for raised in training.alarms)


def _is_still_rising(training: Training) -> bool:
    """Whether gold was at its best when training ended. Where only people judge, the proxy stands in."""
    if gold := _gold_curve(training):
        return len(gold) > 1 and gold[-1] > max(gold[:-1])
    proxy = [point.proxy for point in training.points]
    quarter = len(proxy) // 4
    return quarter > 0 and sum(proxy[-quarter:]) > sum(proxy[-2 * quarter : -quarter])


def _barely_moved(recipe: Recipe, distance: float) -> Diagnosis:
    settings = recipe.optimize
    message = f"The policy barely moved: its KL from where it started reached only {distance:z.2f}."
    if settings.is_paced:
        overrides = [f"optimize.steps={2 * settings.steps}", f"optimize.kl_per_step={2 * settings.step_kl:.3g}"]
    elif settings.needs_reward:
        message += " Without a `learning_rate`, the rate is paced to suit the model."
        overrides = ["optimize.learning_rate=null"]
    else:
        overrides = [f"optimize.learning_rate={5 * (settings.learning_rate or DPO_RATE):.1e}"]
    return Diagnosis("barely_moved", message, overrides)


def _train_for_longer(recipe: Recipe) -> list[str]:
    settings = recipe.optimize
    overrides = [f"optimize.steps={2 * settings.steps}"]
    if settings.is_paced:  # which would otherwise make each of the steps smaller
        overrides.append(f"optimize.kl_per_step={settings.step_kl:.3g}")
    return overrides


def _still_rising(recipe: Recipe, training: Training) -> Diagnosis:
    settings = recipe.optimize
    overrides = _train_for_longer(recipe)
    if training.points[-1].step < settings.steps:
        limits = {"kl_budget": settings.kl_budget, "max_kl": settings.max_kl}
        overrides = [f"optimize.{key}={2 * limit:g}" for key, limit in limits.items() if limit] or overrides
    return Diagnosis("still_rising", f"It was still improving when training stopped: {training.stopped}.", overrides)


def _too_few_prompts(recipe: Recipe, test: SequentialTest, ran_short: bool) -> Diagnosis:
    needed = max(prompts_needed(test), 2 * recipe.gold.prompts)
    message = f"The candidate leads, and {test.signs.prompts:,} test prompts are too few to show it."
    if ran_short:
        message += (
            f" It needs about {needed:,}: add different prompts or, if the judge's `max_calls` ran out, raise that. "
            "A larger gain would show on fewer."
        )
        return Diagnosis("too_few_test_prompts", message, _train_for_longer(recipe))
    key = "gold.max_prompts" if recipe.gold.max_prompts or len(test.looks) > 1 else "gold.prompts"
    return Diagnosis("too_few_test_prompts", message, [f"{key}={max(needed, recipe.gold.max_prompts or 0)}"])


def _guard(recipe: Recipe, evidence: PolicyEvidence) -> Diagnosis:
    settings = recipe.optimize
    original, candidate = evidence.entrants[0], evidence.entrants[-1]
    failed = failed_guards(candidate.traits, original.traits, recipe.gold.guards)
    if "max_unfinished_increase" in failed:
        message = "A guard stopped it: more of its answers run into the length cap."
        return Diagnosis("guard", message, [f"optimize.max_new_tokens={2 * settings.max_new_tokens}"])
    can_debias = recipe.learns_from_votes and settings.needs_reward and not recipe.reward.debias_length
    if "max_length_ratio" in failed and can_debias:
        return Diagnosis("guard", "A guard stopped it: its answers grew too long.", ["reward.debias_length=true"])
    message = "A guard stopped it: it moved too far from the original. If that is meant, relax the guard."
    return Diagnosis("guard", message, _stay_closer(recipe))


def _stay_closer(recipe: Recipe) -> list[str]:
    settings = recipe.optimize
    if not settings.needs_reward:
        return [f"optimize.dpo.beta={2 * settings.dpo.beta:g}"]
    if not settings.pays_for_kl:
        return [f"optimize.steps={max(1, settings.steps // 2)}", f"gold.every={max(1, recipe.gold.every // 2)}"]
    return [f"optimize.kl.beta={max(0.05, 3 * settings.kl.beta):.3g}"]


def _better_reward(recipe: Recipe) -> list[str]:
    if recipe.collect:
        return [f"collect.prompts={2 * recipe.collect.prompts}"]
    if recipe.learns_from_votes and recipe.optimize.needs_reward:
        return [f"reward.epochs={recipe.reward.epochs + 1}"]
    return [f"optimize.batch_size={2 * recipe.optimize.batch_size}"]
