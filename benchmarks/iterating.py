"""Whether further rounds pay, on a preference of `preferences.py`.

    python benchmarks/iterating.py FOLDER/KIND.yaml rounds.png

It continues the round in that folder up to three, each of which collects on the newest champion. Then it compares
the original, the first champion and the last, on the same test prompts.
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rlhf_pipeline import flows
from rlhf_pipeline.flows.launch import launch

ROUNDS = 3
SHOWN = ("round", "outcome", "reason", "reward_accuracy", "win_rate", "win_rate_interval", "champion_win_rate", "kl")


def plot(rounds: list[dict[str, Any]], path: str) -> None:
    """Each tested candidate's win rates, and its KL from the original."""
    tested = [entry for entry in rounds if entry["win_rate"] is not None]
    names = [f"Round {entry['round']}\n{entry['outcome'].replace('_', ' ')}" for entry in tested]
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    wins, distance = figure.subplots(1, 2, width_ratios=[3, 2])

    lows, highs = zip(*(entry["win_rate_interval"] for entry in tested), strict=True)
    wins.vlines(names, lows, highs)
    wins.plot(names, [entry["win_rate"] for entry in tested], "o-", label="Over the original")
    wins.plot(names, [entry["champion_win_rate"] for entry in tested], "s--", label="Over the champion of the time")
    wins.axhline(0.5, color="grey", linewidth=0.8)
    wins.set(title="Wins on test prompts, as served", ylim=(0, 1.03))
    wins.yaxis.set_major_formatter(PercentFormatter(1))
    wins.legend(loc="lower left")

    distance.bar(names, [entry["kl"] for entry in tested], width=0.5)
    distance.set(title="KL from the original")
    for axes in (wins, distance):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main(recipe: Path, picture: str) -> None:
    workspace = recipe.parent / "workspace"
    rounds = flows.run(recipe, overrides=[f"rounds={ROUNDS}"], workspace=workspace)["rounds"]
    print(json.dumps([{key: entry[key] for key in SHOWN} for entry in rounds], indent=1))
    plot(rounds, picture)

    champions = [entry["policy"] for entry in rounds if entry["promoted"]]
    if len(champions) < 2:
        sys.exit("Fewer than two rounds were promoted, so there are no two champions to compare.")
    models = [rounds[0]["original"], champions[0], champions[-1]]
    print(json.dumps(launch("compare", recipe, [], workspace, models=models), indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
