"""The parts of a report that show how the proxy and gold moved under optimisation: by training, and by best-of-n.

The "proxy" is the reward that was optimised, and "gold" is the independent judge.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.evaluation.curves import BestOf, Fit, fit_curve
from rlhf_core.evaluation.policy_evidence import Training
from rlhf_core.reports import figures
from rlhf_core.reports.page import Part, Table


@dataclass(frozen=True)
class CurveParts:
    """Parts of a page, sorted by the panel that they belong in."""

    proxy: list[Part]
    independent: list[Part]


def training_parts(training: Training | None) -> CurveParts:
    """Return the proxy's curve against KL and, if gold was asked during training, gold's curve."""
    if training is None:
        return CurveParts(proxy=[], independent=[])
    points = training.points
    kl = [point.kl for point in points]
    chosen = [point.step for point in points].index(training.chosen)
    original_gold = training.original_gold
    where = "the rollouts" if original_gold is None else "validation prompts"

    stop = (
        f"Training stopped after step {points[-1].step}: {training.stopped}. The candidate is step {training.chosen}."
    )
    proxy_picture = figures.against_kl("proxy", kl, [point.proxy for point in points], chosen)
    proxy_part = Part(f"The proxy in training, on {where}", [stop, proxy_picture])
    if original_gold is None:
        return CurveParts(proxy=[proxy_part], independent=[])

    gold = [point.gold or 0.0 for point in points]
    fit = fit_curve("rl", kl, [value - original_gold for value in gold])
    gold_picture = figures.against_kl("gold", kl, gold, chosen, fit, original_gold)
    rows = [(point.step, f"{point.kl:z.1f}", f"{value:.3f}") for point, value in zip(points, gold, strict=True)]
    table = Table(["Step", "KL", "Gold"], rows, folded="Each evaluation")
    gold_part = Part(f"Gold in training, on {where}", [describe_fit(fit), gold_picture, table])
    return CurveParts(proxy=[proxy_part], independent=[gold_part])


def best_of_parts(points: Sequence[BestOf]) -> CurveParts:
    """Return the curves of the gain in the proxy and in gold from keeping the proxy's best of n answers."""
    if not points:
        return CurveParts(proxy=[], independent=[])
    kl = [point.kl for point in points]
    gains = [point.gold - points[0].gold for point in points]
    fit = fit_curve("best_of_n", kl, gains)
    title = "Best-of-n from the starting policy, before any RL"
    proxy_part = Part(title, [figures.best_of("proxy", points)])
    gold_part = Part(title, [describe_best_of(points), describe_fit(fit), figures.best_of("gold", points, fit)])
    return CurveParts(proxy=[proxy_part], independent=[gold_part])


def describe_best_of(points: Sequence[BestOf]) -> str:
    """Return a sentence on how much gold changes from n = 1 to the largest n, and whether that is beyond noise."""
    last = points[-1]
    if last.gain_low > 0:
        meaning = "a gain"
    elif last.gain_high < 0:
        meaning = "a loss"
    else:
        meaning = "no clear gain"
    return (
        f"The proxy's best of {last.n} changes gold by {last.gold - points[0].gold:+.2f} "
        f"({last.gain_low:+.2f} to {last.gain_high:+.2f}): {meaning}."
    )


def describe_fit(fit: Fit | None) -> str:
    """Return the fitted curve's equation and its peak in words, or say that no curve could be fitted."""
    if fit is None:
        return "There are too few points to fit a curve: it takes three besides the start."
    operator = "-" if fit.beta >= 0 else "+"
    decay = "ln d" if fit.method == "rl" else "d"
    curve = f"With d = √KL, the fitted gain is d·({fit.alpha:.3g} {operator} {abs(fit.beta):.3g}·{decay})."
    if fit.peak_kl is None:
        return f"{curve} It has no peak in sight."
    if fit.peak_kl > fit.furthest_kl:
        return f"{curve} It peaks at KL {fit.peak_kl:.1f}, beyond every point, so that is a guess."
    return f"{curve} It peaks at KL {fit.peak_kl:.1f}."
