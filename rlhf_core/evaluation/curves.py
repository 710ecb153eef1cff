"""Proxy and gold against KL: where they part, the reward is being hacked."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Curve:
    """One round's evaluations on the validation prompts."""

    label: str
    kl: Sequence[float]
    proxy: Sequence[float]
    gold: Sequence[float]
    chosen: int  # index of the round's candidate


def plot_curves(curves: Sequence[Curve], title: str) -> Figure:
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
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    gold_axes.legend(frameon=False, title="★ candidate")
    figure.suptitle(title)
    return figure
