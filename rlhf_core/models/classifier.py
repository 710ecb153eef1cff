"""A sequence classifier, on an encoder or a decoder, whose output does not depend on its batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_core.distributed.hardware import Hardware, Pass
from rlhf_core.kernels.packing import costs
from rlhf_core.models.encoding import Encoder, Tokens
from rlhf_core.models.trunk import Trunk

MAX_PADDING = 0.15


class Classifier:
    def __init__(self, model: Any, encoder: Encoder, hardware: Hardware, *, trainable: bool = False) -> None:
        hardware.place(model, trainable=trainable)
        self.model = model
        self.encoder = encoder
        self.hardware = hardware
        self.trunk = Trunk(model, hardware) if is_decoder(model) else None
        if self.trunk is not None:
            self.trunk.speed_up(lambda episodes: self.logits([episode.inputs for episode in episodes]))

    def passes(self, items: Sequence[Sequence[Tokens]]) -> list[Pass]:
        return self.hardware.passes(self.trunk.costs(items) if self.trunk else costs(items, share=False))

    def logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences, classes] in fp32. In training they are one pass: all their activations are kept anyway."""
        if self.trunk is not None and self.trunk.fast:
            parts = [slice(None)] if torch.is_grad_enabled() else self.trunk.parts(sequences)
            return torch.cat([self._packed(self.trunk, sequences[part]) for part in parts])
        if self.hardware.sharded and torch.is_grad_enabled():
            return self._padded(sequences)  # every process must run the layers the same number of times
        groups = list(self._similar_lengths(sequences))
        logits = torch.cat([self._padded([sequences[index] for index in group]) for group in groups])
        return logits[torch.tensor([index for group in groups for index in group]).argsort()]

    def _packed(self, trunk: Trunk, sequences: Sequence[Tokens]) -> Tensor:
        # transformers pools at the last token that is not its pad token. Following it, even where a text ends
        # in an EOS that is also the pad token, keeps our scores equal to those of the exported model.
        pad, start, pooled = self.model.config.pad_token_id, 0, []
        for sequence in sequences:
            pooled.append(start + next((i for i in reversed(range(len(sequence))) if sequence[i] != pad), 0))
            start += len(sequence)
        head = self.model.score
        return head(trunk.hidden(sequences, pooled).to(head.weight.dtype)).float()

    def _similar_lengths(self, sequences: Sequence[Tokens]) -> Iterator[list[int]]:
        can_pad = getattr(self.model.config, "pad_token_id", None) is not None
        budget = self.hardware.settings.micro_batch_tokens if can_pad else 0
        group: list[int] = []
        tokens = 0
        for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
            length = len(sequences[index])
            padded = length * (len(group) + 1)
            if group and (padded > budget or padded - tokens - length > max(32, MAX_PADDING * padded)):
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += length
        yield group

    def _padded(self, sequences: Sequence[Tokens]) -> Tensor:
        width = max(map(len, sequences))

        def pad(rows: Sequence[Sequence[int]], value: int | None) -> Tensor:
            return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], device=self.hardware.device)

        inputs = {
            "input_ids": pad(sequences, getattr(self.model.config, "pad_token_id", None)),
            "attention_mask": pad([[1] * len(sequence) for sequence in sequences], 0),
        }
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = pad([self.encoder.token_types(sequence) for sequence in sequences], 0)
        with self.hardware.running(self.model):
            return self.model(**inputs).logits.float()


def is_decoder(model: Any) -> bool:
    """transformers gives its decoder classifiers one linear layer named `score`."""
    return isinstance(getattr(model, "score", None), torch.nn.Linear)
