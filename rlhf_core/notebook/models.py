"""The policies and reward models that the Python API returns."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.episodes.play import play
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.generation.policy import Policy, stored_sampling
from rlhf_core.judges.base import Score, score_each
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.registry import load_scorer
from rlhf_core.judges.settings import ModelJudge
from rlhf_core.models.settings import Serving
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.notebook.arguments import every_prompt_row, texts, validated
from rlhf_core.notebook.episodes import Conversation, conversations
from rlhf_core.runtime.console import ConsoleReporter

if TYPE_CHECKING:
    import pandas as pd

ANSWERS_AT_ONCE = 128


class Summarised:
    """Prints as a heading and some lines, in a terminal and in a notebook."""

    def __init__(self, heading: str, lines: Sequence[str]) -> None:
        self._heading = heading
        self._lines = list(lines)

    def __repr__(self) -> str:
        return "\n  ".join([self._heading, *self._lines])

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self._heading)}</b>" + "".join(f"<br>{escape(line)}" for line in self._lines) + "</p>"


class LoadedReward(Summarised):
    """A reward model. `evidence` and `gate_failures` are known only of one that `train_reward` has just returned."""

    def __init__(
        self,
        settings: ModelJudge,
        hardware: HardwareSettings,
        lines: Sequence[str] = (),
        evidence: RewardEvidence | None = None,
        gate_failures: Sequence[str] = (),
    ) -> None:
        super().__init__(f"Reward model {settings.model}", lines)
        self.settings = settings
        self.evidence = evidence
        self.gate_failures = list(gate_failures)
        self._scorer = load_scorer(settings, JudgeContext(ModelCatalog(), _for_scoring(hardware)))

    @property
    def accuracy(self) -> float | None:
        """The share of held-out pairs whose winner it picked."""
        if self.evidence is None or self.evidence.heldout is None:
            return None
        return self.evidence.heldout.report.accuracy.value

    def score(self, prompts: object, responses: Any) -> list[Score]:
        """One reward for each prompt and its response. Higher is better. None for a text that it cannot read whole."""
        rows = every_prompt_row(prompts)
        return score_each(self._scorer, rows, texts(responses, len(rows)))


class LoadedPolicy(Summarised):
    """A model that answers prompts. `metrics` has a row for each step, if `train_policy` has just returned it."""

    def __init__(
        self,
        source: ModelSource,
        hardware: HardwareSettings,
        lines: Sequence[str] = (),
        metrics: "pd.DataFrame | None" = None,
    ) -> None:
        super().__init__(f"Policy {source.name}", lines)
        self.source = source
        self.metrics = metrics
        self.sampling = stored_sampling(source)
        self._hardware = Hardware(hardware)
        self._policy = Policy.load(source, self.sampling, self._hardware)

    @property
    def folder(self) -> Path:
        return self.source.folder

    def generate(
        self, prompts: object, *, max_new_tokens: int | None = None, temperature: float | None = None, seed: int = 0
    ) -> list[str]:
        """Write one answer to each prompt, by default as it is served. The same seed gives the same answers."""
        rows = every_prompt_row(prompts)
        policy = self._served(max_new_tokens, temperature)
        answers: list[str] = []
        with closing(ConsoleReporter()) as reporter:
            for start in range(0, len(rows), ANSWERS_AT_ONCE):
                reporter.progress("Answering", start, len(rows))
                batch = [row.prompt for row in rows[start : start + ANSWERS_AT_ONCE]]
                answers += [one.reply.text for one in play(policy, batch, seed, "served", first=start)]
        return answers

    def play(
        self,
        prompts: object,
        environment: Mapping[str, Any],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int = 0,
    ) -> list[Conversation]:
        """Play each prompt out with the environment's tools and user, by default as the model is served."""
        return conversations(self._served(max_new_tokens, temperature), every_prompt_row(prompts), environment, seed)

    def _served(self, max_new_tokens: int | None, temperature: float | None) -> Policy:
        serving = validated(Serving, {"max_new_tokens": max_new_tokens, "temperature": temperature})
        sampling = self.sampling.model_copy(update={"serving": serving})
        if sampling != self._policy.sampling:
            self._policy = Policy.load(self.source, sampling, self._hardware)
        return self._policy


def _for_scoring(settings: HardwareSettings) -> Hardware:
    """On a CPU the default is fp32, in which a score is that of plain transformers on any processor."""
    hardware = Hardware(settings)
    if settings.precision == "auto" and not hardware.gpu:
        return Hardware(settings.model_copy(update={"precision": "fp32"}))
    return hardware
