"""A model that gives a number to an answer: one trained here, or any Hugging Face sequence classifier."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Prompt
from rlhf_core.data.transcripts import answers_alone
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.adapters import add_adapters, has_adapters
from rlhf_core.models.classifier import Classifier, is_decoder
from rlhf_core.models.encoding import Encoder
from rlhf_core.models.quantising import quantise_blocks
from rlhf_core.models.settings import Lora, StoredType, TextFormat, is_quantised
from rlhf_core.models.shortening import LONGER_REWARD, MOST_LEFT_OUT
from rlhf_core.models.storage.adapter_folders import save_adapter
from rlhf_core.models.storage.classes import classifier_class
from rlhf_core.models.storage.loading import Loaded, context_length, load
from rlhf_core.models.storage.saving import save_weights, type_to_store
from rlhf_core.models.storage.source import ModelSource, read_notes, write_notes
from rlhf_core.reward.settings import Kind
from rlhf_core.runtime.console import say_once


@dataclass
class Scoring:
    """How a model reads an answer and turns its output into a reward: (raw score - mean) / std.

    It is stored with the model, and used by everything that loads it.
    """

    format: TextFormat  # how a prompt and its response become one text
    max_length: int | None  # the tokens to which a text is cut. None: it is read whole, or gets no score
    label: str | None = None  # the class to reward, for a classifier with several
    mean: float = 0.0
    std: float = 1.0
    heads: int = 1  # with several, each output is a reward of its own, and the raw score is their mean
    kind: Kind = "scalar"
    sees_reasoning: bool = False  # whether it reads a reply's reasoning as well as its answer


class RewardModel:
    """A sequence classifier that scores answers. Make one with `load` or `from_base`."""

    def __init__(
        self, name: str, loaded: Loaded, scoring: Scoring, hardware: Hardware, *, trainable: bool, defer: bool = False
    ) -> None:
        """Wrap a loaded classifier. This settles `scoring`'s format and length limit in place, to suit the model."""
        model = loaded.model
        tokenizer = loaded.tokenizer
        # An encoder whose outputs are rewards, not classes, reads the prompt and the response as a pair of texts.
        is_encoder = not is_decoder(model) and not tokenizer.chat_template
        if scoring.format == "auto" and is_encoder and model.config.num_labels == scoring.heads:
            scoring.format = "pair"
        self.name = name
        self.base = ""  # the identity of the model that it is being trained from
        self.encoder = Encoder(tokenizer, scoring.format, fold_system=True)
        scoring.format = self.encoder.format
        self.context = context_length(model.config, tokenizer)
        if scoring.max_length is not None:
            scoring.max_length = min(scoring.max_length, self.context)
        self.scoring = scoring
        self._rewarded_class = _class_index(name, model.config, scoring.label) if scoring.heads == 1 else 0
        self.classifier = Classifier(model, self.encoder, hardware, trainable=trainable, defer=defer)

    @classmethod
    def load(
        cls,
        source: ModelSource,
        hardware: Hardware,
        label: str | None = None,
        text_format: TextFormat = "auto",
        max_length: int | None = None,
        *,
        sees_reasoning: bool = False,
    ) -> Self:
        """Load a trained model for scoring.

        The options are for a model that was not trained here, and so does not store them.
        """
        loaded = load(classifier_class, source)
        if loaded.untrained:
            raise InputError(
                f"'{source.name}' has no trained scoring head (it lacks {loaded.untrained[0]}), so its scores would "
                "be random. Use a sequence classifier or a reward model, or train one with this as `reward.model`. "
                "A DPO policy is a judge in YAML: `{kind: implicit, model: …, reference: …}`."
            )
        notes = read_notes(source.folder, "reward")
        if notes:
            scoring = Scoring(**notes)
            scoring.sees_reasoning |= sees_reasoning
            scoring.max_length = max_length or scoring.max_length
        else:
            scoring = Scoring(text_format, max_length, label, sees_reasoning=sees_reasoning)
        model = cls(source.name, loaded, scoring, hardware, trainable=False)
        hardware.offload(loaded.model)
        return model

    @classmethod
    def from_base(
        cls, source: ModelSource, scoring: Scoring, hardware: Hardware, seed: int, lora: Lora | None = None
    ) -> Self:
        """Make a trainable model from a base model and a new head, initialised with deviation 1/√(width + 1)."""
        options = {"num_labels": scoring.heads, "ignore_mismatched_sizes": True}
        with torch.random.fork_rng(devices=[]):  # the model is still on the CPU
            torch.default_generator.manual_seed(seed)
            loaded = load(classifier_class, source, **options)
            head = _find_head(loaded.model).float()
            torch.nn.init.normal_(head.weight, std=(head.in_features + 1) ** -0.5)
            if head.bias is not None:
                torch.nn.init.zeros_(head.bias)
        if loaded.tokenizer.pad_token is None:
            loaded.tokenizer.pad_token = loaded.tokenizer.eos_token
        loaded.model.config.pad_token_id = loaded.tokenizer.pad_token_id
        loaded.model.config.get_text_config().pad_token_id = loaded.tokenizer.pad_token_id
        lost = [name for name in loaded.untrained if not name.startswith("score.")] if is_decoder(loaded.model) else []
        if lost:
            raise InputError(f"'{source.name}' cannot be a reward model's base: its files lack {lost[0]}.")

        reward_model = cls(source.name, loaded, scoring, hardware, trainable=lora is None, defer=is_quantised(lora))
        reward_model.base = source.identity
        if lora:
            add_adapters(loaded.model, lora, seed)
            # The head, and any other layer that the base model lacked, starts at random, so it trains in full.
            new_layers = [loaded.model.get_submodule(name.rpartition(".")[0]) for name in loaded.untrained]
            for layer in [head, *new_layers]:
                layer.float().requires_grad_(True)
        if is_quantised(lora):
            quantise_blocks(loaded.model, hardware.precision)
        return reward_model

    def save(self, folder: Path, stored_type: StoredType = "base", *, merge: bool = True) -> None:
        """Save the weights, the tokenizer and `scoring`. In a distributed run, every process must call this.

        Without `merge`, a model that has LoRA adapters saves them and its head in place of its weights.
        """
        model = self.classifier.model
        hardware = self.classifier.hardware
        dtype = type_to_store(model, stored_type)
        if has_adapters(model) and not merge:
            save_adapter(model, self.base, folder, hardware.group, dtype)
        else:
            save_weights(model, folder, hardware.group, dtype, computed_in=hardware.dtype)
        if hardware.group.is_main:
            self.encoder.tokenizer.save_pretrained(folder)
            write_notes(folder, "reward", asdict(self.scoring))

    def visible(self, response: str) -> str:
        """Return what the model reads of a reply: by default, its answer without its reasoning."""
        return response if self.scoring.sees_reasoning else without_reasoning(response)

    def _visible_prompt(self, prompt: Prompt) -> Prompt:
        """The same of a conversation's earlier replies, which in an episode are the policy's own."""
        return prompt if self.scoring.sees_reasoning or isinstance(prompt, str) else answers_alone(prompt)

    def encode(self, prompt: Prompt, response: str) -> Tokens:
        """Return the token ids that the model reads for one answer. They need not fit: see `can_read`."""
        return self.encoder.answers([self._visible_prompt(prompt)], [self.visible(response)], self.scoring.max_length)[
            0
        ]

    def can_read(self, *sequences: Tokens) -> bool:
        """Return whether each of these fits the context whole."""
        return all(len(sequence) <= self.context for sequence in sequences)

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """Return [sequences, heads] raw scores: the logit or, with several classes, the rewarded class's log-odds."""
        logits = self.classifier.logits(sequences)
        if logits.shape[1] == self.scoring.heads:
            return logits
        other_classes = [index for index in range(logits.shape[1]) if index != self._rewarded_class]
        return logits[:, [self._rewarded_class]] - logits[:, other_classes].logsumexp(1, keepdim=True)

    @torch.no_grad()
    def member_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> np.ndarray:
        """Return each head's raw score for each answer, as [heads, answers]. It is NaN for one that does not fit."""
        cut_before = self.encoder.texts_cut
        prompts = list(map(self._visible_prompt, prompts))
        sequences = self.encoder.answers(prompts, list(map(self.visible, responses)), self.scoring.max_length)
        if self.encoder.texts_cut > cut_before:
            say_once(f"  {self.name} reads {self.scoring.max_length:,} tokens, and cuts some texts to score them.")
        # Scoring equal texts once makes them tie exactly, where rounding would pick a winner.
        distinct = [sequence for sequence in dict.fromkeys(sequences) if self.can_read(sequence)]
        score_of = dict(zip(distinct, self._score_across_processes(distinct), strict=True)) if distinct else {}

        scores = np.full((len(sequences), self.scoring.heads), np.nan)
        for row, sequence in enumerate(sequences):
            if sequence not in score_of:
                say_once(
                    f"  {self.name} reads {self.context:,} tokens, and gives longer texts no score. {LONGER_REWARD}"
                )
            elif np.isfinite(score_of[sequence]).all():
                scores[row] = score_of[sequence]
            else:
                total = score_of[sequence].sum()
                raise RlhfError(f"'{self.name}' scored {responses[row][:60]!r} as {total}. Check its weights.")
        return scores.T

    def _score_across_processes(self, sequences: Sequence[Tokens]) -> np.ndarray:
        """Return [sequences, heads] raw scores. Each process scores a share of the sequences, and gets all results."""
        hardware = self.classifier.hardware
        lengths = [len(sequence) for sequence in sequences]
        with hardware.inference(self.classifier.model):
            parts = hardware.group.work_on_share(lengths, lambda share: [self.forward(sequences[share]).cpu()])
        return torch.cat(hardware.group.join(parts)).double().numpy()

    def raw_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """Return each answer's score before normalisation: the mean over the heads."""
        return self.member_scores(prompts, responses).mean(0).tolist()

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """Return each answer's score, shifted and scaled as `normalise` set."""
        return [(score - self.scoring.mean) / self.scoring.std for score in self.raw_scores(prompts, responses)]

    def normalise(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> None:
        """Shift and scale rewards so that these answers have mean 0 and deviation 1."""
        self.scoring.mean, self.scoring.std = mean_and_std(self.raw_scores(prompts, responses))

    @torch.no_grad()
    def divide_head(self, temperature: float) -> None:
        """Divide the head's weights and bias, and so every raw score, by a temperature."""
        for parameter in _find_head(self.classifier.model).parameters():
            parameter.div_(temperature)


def mean_and_std(scores: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the deviation by which to normalise scores. The deviation is 1 if they hardly vary."""
    given = [score for score in scores if not np.isnan(score)]
    unread = len(scores) - len(given)
    if unread > MOST_LEFT_OUT * len(scores):
        raise InputError(
            f"The reward model cannot read {unread:,} of {len(scores):,} prompts with their answers. {LONGER_REWARD}"
        )
    deviation = statistics.pstdev(given)
    return statistics.fmean(given), deviation if deviation > 1e-6 else 1.0


def _find_head(model: Any) -> torch.nn.Linear:
    """Return the last linear layer that has one output for each label. Its name differs between architectures."""
    linear_layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    candidates = [layer for layer in linear_layers if layer.out_features == model.config.num_labels]
    return candidates[-1]


def _class_index(name: str, config: Any, label: str | None) -> int:
    """Return the index of the class called `label`, ignoring case. A model with one output needs no label."""
    if config.num_labels == 1:
        return 0
    index_of = {str(text).lower(): int(index) for index, text in config.id2label.items()}
    if label is None or label.lower() not in index_of:
        problem = "needs a `label`" if label is None else f"has no label '{label}'"
        raise InputError(f"'{name}' {problem}. Name the class to reward: {', '.join(config.id2label.values())}.")
    return index_of[label.lower()]
