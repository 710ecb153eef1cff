"""A model that gives a number to an answer: one of ours, or any Hugging Face sequence classifier."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from rlhf_core.data.records import Prompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.models.adapters import add_adapters
from rlhf_core.models.classifier import Classifier, is_decoder
from rlhf_core.models.encoding import Encoder, Tokens
from rlhf_core.models.loading import Loaded, context_length, load, save
from rlhf_core.models.settings import Lora, TextFormat
from rlhf_core.models.source import ModelSource, read_notes, write_notes
from rlhf_core.reward.settings import Kind


@dataclass
class Scoring:
    """Stored with the model, and used by everything that loads it. A reward is (raw - mean) / std."""

    format: TextFormat
    max_length: int
    label: str | None = None
    mean: float = 0.0
    std: float = 1.0
    heads: int = 1  # with several, each output is a reward of its own, and the raw score is their mean
    kind: Kind = "scalar"


class RewardModel:
    def __init__(self, name: str, loaded: Loaded, scoring: Scoring, hardware: Hardware, *, trainable: bool) -> None:
        model, tokenizer = loaded.model, loaded.tokenizer
        if scoring.format == "auto" and not is_decoder(model) and model.config.num_labels == scoring.heads:
            scoring.format = "pair"
        self.name = name
        self.encoder = Encoder(tokenizer, scoring.format)
        scoring.format = self.encoder.format
        scoring.max_length = min(scoring.max_length, context_length(model, tokenizer))
        self.scoring = scoring
        self._class = _class_index(name, model.config, scoring.label) if scoring.heads == 1 else 0
        self.classifier = Classifier(model, self.encoder, hardware, trainable=trainable)

    @classmethod
    def load(
        cls,
        source: ModelSource,
        hardware: Hardware,
        label: str | None = None,
        text_format: TextFormat = "auto",
        max_length: int | None = None,
    ) -> Self:
        """A trained model. The arguments are for one that does not carry its own."""
        loaded = load(AutoModelForSequenceClassification, source)
        if loaded.untrained:
            raise InputError(
                f"'{source.name}' has no trained scoring head (it lacks {loaded.untrained[0]}), so its scores would "
                "be random. Use a sequence classifier or a reward model, or train one with this as `reward.model`. "
                "A DPO policy is a judge in YAML: `{kind: implicit, model: …, reference: …}`."
            )
        notes = read_notes(source.folder, "reward")
        scoring = Scoring(**notes) if notes else Scoring(text_format, max_length or 4096, label)
        return cls(source.name, loaded, scoring, hardware, trainable=False)

    @classmethod
    def from_base(
        cls, source: ModelSource, scoring: Scoring, hardware: Hardware, seed: int, lora: Lora | None = None
    ) -> Self:
        """A trainable model with a new head, initialised with deviation 1/√(d+1)."""
        options = {"num_labels": scoring.heads, "ignore_mismatched_sizes": True}
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            loaded = load(AutoModelForSequenceClassification, source, **options)
            head = _head(loaded.model)
            torch.nn.init.normal_(head.weight, std=(head.in_features + 1) ** -0.5)
            if head.bias is not None:
                torch.nn.init.zeros_(head.bias)
        if loaded.tokenizer.pad_token is None:
            loaded.tokenizer.pad_token = loaded.tokenizer.eos_token
        loaded.model.config.pad_token_id = loaded.tokenizer.pad_token_id
        made = cls(source.name, loaded, scoring, hardware, trainable=lora is None)
        if lora:
            add_adapters(loaded.model, lora, seed)
            for new in [head, *(loaded.model.get_submodule(name.rpartition(".")[0]) for name in loaded.untrained)]:
                new.float().requires_grad_(True)
        return made

    def save(self, folder: Path) -> None:
        save(self.classifier.model, self.encoder.tokenizer, folder, self.classifier.hardware.group)
        if self.classifier.hardware.group.leads:
            write_notes(folder, "reward", asdict(self.scoring))

    def encode(self, prompt: Prompt, response: str) -> Tokens:
        return self.encoder.answer(prompt, response, self.scoring.max_length)

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences, heads] raw scores: the logit or, with several classes, the label's log-odds."""
        logits = self.classifier.logits(sequences)
        if logits.shape[1] == self.scoring.heads:
            return logits
        others = [index for index in range(logits.shape[1]) if index != self._class]
        return logits[:, [self._class]] - logits[:, others].logsumexp(1, keepdim=True)

    @torch.no_grad()
    def member_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> np.ndarray:
        """[heads, answers], raw."""
        sequences = self.encoder.answers(prompts, responses, self.scoring.max_length)
        if not sequences:
            return np.zeros((self.scoring.heads, 0))
        # Scoring equal texts once makes them tie exactly, where rounding would pick a winner.
        rows = {sequence: row for row, sequence in enumerate(dict.fromkeys(sequences))}
        distinct, hardware = list(rows), self.classifier.hardware
        with hardware.at_hand(self.classifier.model):
            parts = hardware.group.divide(list(map(len, distinct)), lambda own: [self.forward(distinct[own]).cpu()])
        scores = torch.cat(parts).double().numpy()[[rows[sequence] for sequence in sequences]]
        for row in np.flatnonzero(~np.isfinite(scores).all(1)).tolist():
            raise RlhfError(f"'{self.name}' scored {responses[row][:60]!r} as {scores[row].sum()}. Check its weights.")
        return scores.T

    def raw_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        return self.member_scores(prompts, responses).mean(0).tolist()

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        return [(score - self.scoring.mean) / self.scoring.std for score in self.raw_scores(prompts, responses)]

    def normalise(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> None:
        """Shift and scale rewards so that these answers have mean 0 and deviation 1."""
        self.scoring.mean, self.scoring.std = level_and_scale(self.raw_scores(prompts, responses))

    @torch.no_grad()
    def divide_head(self, temperature: float) -> None:
        for parameter in _head(self.classifier.model).parameters():
            parameter.div_(temperature)


def level_and_scale(scores: Sequence[float]) -> tuple[float, float]:
    deviation = statistics.pstdev(scores)
    return statistics.fmean(scores), deviation if deviation > 1e-6 else 1.0


def _head(model: Any) -> torch.nn.Linear:
    outputs = model.config.num_labels
    return [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m.out_features == outputs][-1]


def _class_index(name: str, config: Any, label: str | None) -> int:
    if config.num_labels == 1:
        return 0
    labels = {str(text).lower(): int(index) for index, text in config.id2label.items()}
    if label is None or label.lower() not in labels:
        problem = "needs a `label`" if label is None else f"has no label '{label}'"
        raise InputError(f"'{name}' {problem}. Name the class to reward: {', '.join(config.id2label.values())}.")
    return labels[label.lower()]
