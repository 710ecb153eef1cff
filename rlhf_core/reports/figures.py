"""The reports' figures. None holds a prompt or an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlhf_core.evaluation.curves import BestOf, Fit
from rlhf_core.evaluation.policy_evidence import Point
from rlhf_core.evaluation.reward_evidence import Histogram
from rlhf_core.evaluation.reward_report import Calibration
from rlhf_core.reports.page import Picture

PROXY, GOLD, GREY = "#2458a6", "#b8860b", "#6b7480"
ROOT_KL = "√KL from the original policy"


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(6.4, 3.1), dpi=100).add_axes((0.12, 0.16, 0.86, 0.81))
    axes.set(xlabel=x, ylabel=y)
    _quieten(axes)
    return axes


def _quieten(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _picture(axes: Axes, name: str, description: str) -> Picture:
    axes.legend(frameon=False, fontsize=9)
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(content := BytesIO(), format="png")
    return Picture(name, description, content.getvalue())


def calibration(own: Calibration) -> Picture:
    axes = _axes("The judge's confidence", "Votes on its side")
    confidence, agreement, pairs = np.array([(b.confidence, b.agreement, b.pairs) for b in own.bins]).T
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, label="Calibrated")
    axes.plot(confidence, agreement, color=GOLD, label="Measured; area is the number of pairs")
    axes.scatter(confidence, agreement, 10 + 200 * pairs / pairs.max(), GOLD, clip_on=False)
    return _picture(axes, "calibration", "Share of votes on the judge's side, against its confidence")


def histogram(own: Histogram) -> Picture:
    axes = _axes("Raw score", "Pairs")
    axes.stairs(own.winners, own.edges, fill=True, alpha=0.5, color=PROXY, label="The winner's")
    axes.stairs(own.losers, own.edges, color="black", label="The loser's")
    return _picture(axes, "scores", "Histograms of the winners' and the losers' scores")


def against_kl(
    kind: str, kl: Sequence[float], values: Sequence[float], chosen: int, fit: Fit | None, level: float
) -> Picture:
    """`kind` is `proxy` or `gold`, and `level` the original policy's gold, from which the fit counts its gain."""
    axes, colour = _axes(ROOT_KL, kind.capitalize()), PROXY if kind == "proxy" else GOLD
    d = np.sqrt(np.maximum(kl, 0))
    axes.plot(d, values, "o-", color=colour, markersize=4, label="Checkpoints, in order")
    axes.plot(d[chosen], values[chosen], "*", color="black", markersize=13, label="The candidate")
    _draw_fit(axes, fit, level)
    return _picture(axes, f"{kind}_against_kl", f"{kind.capitalize()} against the square root of KL")


def best_of(kind: str, points: Sequence[BestOf], fit: Fit | None) -> Picture:
    axes, d = _axes("√KL of best-of-n, at most", f"Gain in {kind}"), np.sqrt([point.kl for point in points])
    gains = [getattr(point, kind) - getattr(points[0], kind) for point in points]
    axes.plot(d, gains, "o-", color=PROXY if kind == "proxy" else GOLD, markersize=4, label="Best of n by the proxy")
    if kind == "gold":
        axes.fill_between(d, [p.gain_low for p in points], [p.gain_high for p in points], color=GOLD, alpha=0.15, lw=0)
    for x, y, point in zip(d, gains, points, strict=True):
        axes.annotate(str(point.n), (x, y), (-4, 6), textcoords="offset points", fontsize=8)
    axes.margins(y=0.1)
    _draw_fit(axes, fit, 0.0)
    return _picture(axes, f"best_of_n_{kind}", f"Gain in {kind} from the best of n answers")


def _draw_fit(axes: Axes, fit: Fit | None, level: float) -> None:
    if fit is not None:
        d = np.linspace(0, np.sqrt(fit.furthest_kl), 100)
        axes.plot(d, level + fit.gain(d), "--", color=GREY, label="Fitted curve")
        if fit.peak_kl is not None and fit.peak_kl <= fit.furthest_kl:
            axes.axvline(np.sqrt(fit.peak_kl), color=GREY, linestyle=":", label="Its peak")


@dataclass(frozen=True)
class Curve:
    """One round's evaluations on the validation prompts."""

    label: str
    kl: Sequence[float]
    proxy: Sequence[float]
    gold: Sequence[float]
    chosen: int  # index of the round's candidate


def all_rounds(curves: Sequence[Curve], title: str) -> Figure:
    figure = Figure(figsize=(9, 3.4), dpi=120, layout="constrained")
    proxy_axes, gold_axes = figure.subplots(1, 2, sharex=True)
    for curve in curves:
        for axes, values in ((proxy_axes, curve.proxy), (gold_axes, curve.gold)):
            (line,) = axes.plot(curve.kl, values, marker="o", markersize=4, label=curve.label)
            axes.plot(curve.kl[curve.chosen], values[curve.chosen], "*", markersize=14, color=line.get_color())
    proxy_axes.set(title="Proxy: what is optimised", ylabel="Reward, on its round's scale")
    gold_axes.set(title="Gold: the independent judge", ylabel="Gold score")
    for axes in (proxy_axes, gold_axes):
        axes.set_xlabel("KL from the original policy (nats)")
        _quieten(axes)
    gold_axes.legend(frameon=False, title="★ candidate")
    figure.suptitle(title)
    return figure


def sweep(curves: Mapping[str, Sequence[Point]], chosen: Sequence[int], title: str) -> Figure:
    """Labels are the settings that were swept."""
    figure = Figure(figsize=(9, 3.9), dpi=120, layout="constrained")
    by_kl, by_time = figure.subplots(1, 2, sharey=True)
    for (label, points), step in zip(curves.items(), chosen, strict=True):
        gold, best = [point.gold or 0.0 for point in points], [point.step for point in points].index(step)
        for axes, x in ((by_kl, [p.kl for p in points]), (by_time, [p.seconds or 0.0 for p in points])):
            (line,) = axes.plot(x, gold, marker="o", markersize=4, label=label[:60].replace("$", r"\$"))
            axes.plot(x[best], gold[best], "*", markersize=14, color=line.get_color())
            _quieten(axes)
    by_kl.set(xlabel="KL from the original policy (nats)", ylabel="Gold score")
    by_time.set(xlabel="Seconds of training, without evaluations")
    figure.legend(*by_kl.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.suptitle(f"{title} (★ candidate)")
    return figure
