"""The results of the Python API that are tables: preferences, a comparison of policies, and training metrics."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from rlhf_core.data.description import describe
from rlhf_core.data.in_memory import comparisons_frame, ratings_frame
from rlhf_core.data.records import Comparison
from rlhf_core.notebook.models import Summarised
from rlhf_core.runtime.console import ConsoleReporter
from rlhf_core.stages.compare import Compared

ROWS_SHOWN = 5


class Preferences(Summarised):
    """Votes, as a sequence of comparisons. Each has a prompt, two or more answers, and the votes on them."""

    def __init__(self, comparisons: Sequence[Comparison], remarks: Sequence[str]) -> None:
        counts = describe(comparisons)
        heading = f"{counts.comparisons:,} comparisons: {counts.pairs:,} decided pairs and {counts.ties:,} ties"
        if counts.ratings:
            heading += f"; {counts.ratings:,} ratings"
        super().__init__(heading, remarks)
        self.comparisons = list(comparisons)

    def __len__(self) -> int:
        return len(self.comparisons)

    def __iter__(self) -> Iterator[Comparison]:
        return iter(self.comparisons)

    def __getitem__(self, index: int) -> Comparison:
        return self.comparisons[index]

    def to_pandas(self) -> pd.DataFrame:
        """A row for each vote on a pair of answers. `read_preferences` and `train_reward` take it back."""
        return comparisons_frame(self.comparisons)

    def ratings(self) -> pd.DataFrame:
        """A row for each thumb up or down. `to_pandas` has only the pairs that these give."""
        return ratings_frame(self.comparisons)

    def _repr_html_(self) -> str:
        first_rows = comparisons_frame(self.comparisons[:ROWS_SHOWN]).head(ROWS_SHOWN)
        return super()._repr_html_() + first_rows.to_html(index=False)


class PolicyComparison(Summarised):
    """Who won: `verdict` in words, `pairs` with each policy's win rate over each other, and Elo `ratings`."""

    def __init__(self, compared: Compared) -> None:
        evidence = compared.evidence
        lines = [f"{match.a} wins {match.win_rate} against {match.b}." for match in evidence.matches]
        lines += [f"{entrant.name}: {failure}" for entrant in evidence.entrants for failure in entrant.failures]
        super().__init__(compared.page.verdict, lines)
        self.verdict = compared.page.verdict
        self.page = compared.page
        rows = []
        for match in evidence.matches:
            rate = match.win_rate
            rows.append((match.a, match.b, rate.value, rate.low, rate.high))
            rows.append((match.b, match.a, 1 - rate.value, 1 - rate.high, 1 - rate.low))
        self.pairs = pd.DataFrame(rows, columns=["policy", "against", "win_rate", "low", "high"])
        self.ratings = pd.DataFrame(
            [(name, rating.value, rating.low, rating.high) for name, rating in evidence.ratings.items()],
            columns=["policy", "rating", "low", "high"],
        )

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.ratings.to_html(index=False, float_format="{:.0f}".format)


class RecordingReporter(ConsoleReporter):
    """Shows messages and progress, and keeps the metrics."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[int, dict[str, float]] = {}

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        self._steps.setdefault(step, {}).update(values)

    def training_steps(self) -> pd.DataFrame:
        """A row for each step of training, with a column for each metric."""
        return pd.DataFrame([{"step": step, **values} for step, values in sorted(self._steps.items()) if step > 0])
