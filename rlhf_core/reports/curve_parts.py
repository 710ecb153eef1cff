"""The parts of a page that show optimisation. Each comes as two: the proxy's, and gold's."""

from collections.abc import Sequence

from rlhf_core.evaluation.curves import BestOf, Fit, fit_curve
from rlhf_core.evaluation.policy_evidence import Training
from rlhf_core.reports import figures
from rlhf_core.reports.page import Part, Table

Parts = dict[str, list[Part]]  # by the kind of their panel


def training_parts(training: Training | None) -> Parts:
    if training is None:
        return {"proxy": [], "independent": []}
    points, level = training.points, training.original_gold
    kl, chosen = [point.kl for point in points], [point.step for point in points].index(training.chosen)
    where = "the rollouts" if level is None else "validation prompts"
    proxy = figures.against_kl("proxy", kl, [point.proxy for point in points], chosen, None, 0.0)
    stop = (
        f"Training stopped after step {points[-1].step}: {training.stopped}. The candidate is step {training.chosen}."
    )
    parts: Parts = {"proxy": [Part(f"The proxy in training, on {where}", [stop, proxy])], "independent": []}
    if level is not None:
        gold = [point.gold or 0.0 for point in points]
        fit = fit_curve("rl", kl, [value - level for value in gold])
        rows = [(point.step, f"{point.kl:z.1f}", f"{value:.3f}") for point, value in zip(points, gold, strict=True)]
        picture = figures.against_kl("gold", kl, gold, chosen, fit, level)
        table = Table(["Step", "KL", "Gold"], rows, folded="Each evaluation")
        parts["independent"].append(Part(f"Gold in training, on {where}", [describe_fit(fit), picture, table]))
    return parts


def best_of_parts(points: Sequence[BestOf]) -> Parts:
    if not points:
        return {"proxy": [], "independent": []}
    fit = fit_curve("best_of_n", [point.kl for point in points], [point.gold - points[0].gold for point in points])
    title = "Best-of-n from the starting policy, before any RL"
    return {
        "proxy": [Part(title, [figures.best_of("proxy", points, None)])],
        "independent": [
            Part(title, [describe_best_of(points), describe_fit(fit), figures.best_of("gold", points, fit)])
        ],
    }


def describe_best_of(points: Sequence[BestOf]) -> str:
    last = points[-1]
    meaning = "a gain" if last.gain_low > 0 else "a loss" if last.gain_high < 0 else "no clear gain"
    return (
        f"The proxy's best of {last.n} changes gold by {last.gold - points[0].gold:+.2f} "
        f"({last.gain_low:+.2f} to {last.gain_high:+.2f}): {meaning}."
    )


def describe_fit(fit: Fit | None) -> str:
    if fit is None:
        return "There are too few points to fit a curve: it takes three besides the start."
    term = f"{'-' if fit.beta >= 0 else '+'} {abs(fit.beta):.3g}·{'ln d' if fit.method == 'rl' else 'd'}"
    curve = f"With d = √KL, the fitted gain is d·({fit.alpha:.3g} {term})."
    if fit.peak_kl is None:
        return f"{curve} It has no peak in sight."
    beyond = ", beyond every point, so that is a guess" * (fit.peak_kl > fit.furthest_kl)
    return f"{curve} It peaks at KL {fit.peak_kl:.1f}{beyond}."
