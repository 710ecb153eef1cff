"""The reports' figures. None holds a prompt or an answer.

The "proxy" is the reward that was optimised, and "gold" is the independent judge. The "candidate" is the checkpoint
that training picked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlhf_core.evaluation.curves import BestOf, Fit
from rlhf_core.evaluation.policy_evidence import Point
from rlhf_core.evaluation.rewards.accuracy import Calibration
from rlhf_core.evaluation.rewards.evidence import Histogram
from rlhf_core.reports.page import Picture

BLUE = "#2458a6"
AMBER = "#b8860b"
GREY = "#6b7480"
MAX_LABEL_LENGTH = 60

ScoreKind = Literal["proxy", "gold"]
COLOURS: dict[ScoreKind, str] = {"proxy": BLUE, "gold": AMBER}


def calibration(measured: Calibration) -> Picture:
    """Draw the calibration curve: the share of votes on the judge's side, against the judge's confidence."""
    confidence = np.array([point.confidence for point in measured.bins])
    agreement = np.array([point.agreement for point in measured.bins])
    pairs = np.array([point.pairs for point in measured.bins])
    marker_areas = 10 + 200 * pairs / pairs.max()

    axes = _new_axes("The judge's confidence", "Votes on its side")
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, label="Calibrated")
    axes.plot(confidence, agreement, color=AMBER, label="Measured; area is the number of pairs")
    axes.scatter(confidence, agreement, s=marker_areas, c=AMBER, clip_on=False)
    return _to_picture(axes, "calibration", "Share of votes on the judge's side, against its confidence")


def histogram(counts: Histogram) -> Picture:
    """Draw the histograms of the scores that a judge gave to the votes' winners and to their losers."""
    axes = _new_axes("Raw score", "Pairs")
    axes.stairs(counts.winners, counts.edges, fill=True, alpha=0.5, color=BLUE, label="The winner's")
    axes.stairs(counts.losers, counts.edges, color="black", label="The loser's")
    return _to_picture(axes, "scores", "Histograms of the winners' and the losers' scores")


def against_kl(
    kind: ScoreKind,
    kl: Sequence[float],
    values: Sequence[float],
    chosen: int,
    fit: Fit | None = None,
    original_gold: float = 0.0,
) -> Picture:
    """Draw each checkpoint's score against √KL, with a star on the checkpoint whose index is `chosen`.

    A `fit` is a curve of the gain in gold, so it is drawn upwards from `original_gold`.
    """
    root_kl = np.sqrt(np.maximum(kl, 0))  # an estimate of KL can be just below zero
    axes = _new_axes("√KL from the original policy", kind.capitalize())
    axes.plot(root_kl, values, "o-", color=COLOURS[kind], markersize=4, label="Checkpoints, in order")
    axes.plot(root_kl[chosen], values[chosen], "*", color="black", markersize=13, label="The candidate")
    if fit is not None:
        _draw_fit(axes, fit, original_gold)
    return _to_picture(axes, f"{kind}_against_kl", f"{kind.capitalize()} against the square root of KL")


def best_of(kind: ScoreKind, points: Sequence[BestOf], fit: Fit | None = None) -> Picture:
    """Draw the gain over n = 1 from keeping the proxy's best of n answers, against √KL. Gold's has its interval."""
    root_kl = np.sqrt([point.kl for point in points])
    scores = [point.proxy if kind == "proxy" else point.gold for point in points]
    gains = [score - scores[0] for score in scores]

    axes = _new_axes("√KL of best-of-n, at most", f"Gain in {kind}")
    axes.plot(root_kl, gains, "o-", color=COLOURS[kind], markersize=4, label="Best of n by the proxy")
    if kind == "gold":
        lows = [point.gain_low for point in points]
        highs = [point.gain_high for point in points]
        axes.fill_between(root_kl, lows, highs, color=AMBER, alpha=0.15, lw=0)
    for x, y, point in zip(root_kl, gains, points, strict=True):
        axes.annotate(str(point.n), (x, y), (-4, 6), textcoords="offset points", fontsize=8)
    axes.margins(y=0.1)
    if fit is not None:
        _draw_fit(axes, fit, 0.0)
    return _to_picture(axes, f"best_of_n_{kind}", f"Gain in {kind} from the best of n answers")


@dataclass(frozen=True)
class Curve:
    """One round's evaluations on the validation prompts."""

    label: str
    kl: Sequence[float]
    proxy: Sequence[float]
    gold: Sequence[float]
    chosen: int  # index of the round's candidate


def all_rounds(curves: Sequence[Curve], title: str) -> Figure:
    """Draw the proxy and gold side by side against KL, with one line for each round."""
    figure = Figure(figsize=(9, 3.4), dpi=120, layout="constrained")
    proxy_axes, gold_axes = figure.subplots(1, 2, sharex=True)
    for curve in curves:
        _draw_line_with_star(proxy_axes, curve.kl, curve.proxy, curve.chosen, curve.label)
        _draw_line_with_star(gold_axes, curve.kl, curve.gold, curve.chosen, curve.label)
    proxy_axes.set(title="Proxy: what is optimised", ylabel="Reward, on its round's scale")
    gold_axes.set(title="Gold: the independent judge", ylabel="Gold score")
    for axes in (proxy_axes, gold_axes):
        axes.set_xlabel("KL from the original policy (nats)")
        _apply_style(axes)
    gold_axes.legend(frameon=False, title="★ candidate")
    figure.suptitle(title)
    return figure


def sweep(curves: Mapping[str, Sequence[Point]], chosen: Sequence[int], title: str) -> Figure:
    """Draw gold against KL and against training time, with one line for each combination of a sweep.

    The keys of `curves` describe the settings that were swept, and `chosen` holds each combination's candidate step.
    """
    figure = Figure(figsize=(9, 3.9), dpi=120, layout="constrained")
    by_kl, by_time = figure.subplots(1, 2, sharey=True)
    for (settings, points), step in zip(curves.items(), chosen, strict=True):
        label = settings[:MAX_LABEL_LENGTH].replace("$", r"\$")  # matplotlib reads text between dollars as maths
        gold = [point.gold or 0.0 for point in points]
        candidate = [point.step for point in points].index(step)
        _draw_line_with_star(by_kl, [point.kl for point in points], gold, candidate, label)
        _draw_line_with_star(by_time, [point.seconds or 0.0 for point in points], gold, candidate, label)
        _apply_style(by_kl)
        _apply_style(by_time)
    by_kl.set(xlabel="KL from the original policy (nats)", ylabel="Gold score")
    by_time.set(xlabel="Seconds of training, without evaluations")
    figure.legend(*by_kl.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.suptitle(f"{title} (★ candidate)")
    return figure


def _new_axes(x_label: str, y_label: str) -> Axes:
    """Return the labelled axes of a new figure, of the size that a report's page shows."""
    figure = Figure(figsize=(6.4, 3.1), dpi=100)
    axes = figure.add_axes((0.12, 0.16, 0.86, 0.81))
    axes.set(xlabel=x_label, ylabel=y_label)
    _apply_style(axes)
    return axes


def _apply_style(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _to_picture(axes: Axes, name: str, description: str) -> Picture:
    """Add the legend, and render the axes' figure as a PNG."""
    axes.legend(frameon=False, fontsize=9)
    assert isinstance(axes.figure, Figure)
    png = BytesIO()
    axes.figure.savefig(png, format="png")
    return Picture(name, description, png.getvalue())


def _draw_fit(axes: Axes, fit: Fit, baseline: float) -> None:
    """Draw `baseline` plus the fitted gain over the range of the data, and mark its peak if that lies within it."""
    root_kl = np.linspace(0, np.sqrt(fit.furthest_kl), 100)
    axes.plot(root_kl, baseline + fit.gain(root_kl), "--", color=GREY, label="Fitted curve")
    if fit.peak_kl is not None and fit.peak_kl <= fit.furthest_kl:
        axes.axvline(np.sqrt(fit.peak_kl), color=GREY, linestyle=":", label="Its peak")


def _draw_line_with_star(axes: Axes, x: Sequence[float], y: Sequence[float], starred: int, label: str) -> None:
    """Draw a line through the points, with a star of the same colour on the point whose index is `starred`."""
    (line,) = axes.plot(x, y, marker="o", markersize=4, label=label)
    axes.plot(x[starred], y[starred], "*", markersize=14, color=line.get_color())
