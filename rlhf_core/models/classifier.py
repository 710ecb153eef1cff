"""Running a sequence classifier, on an encoder or a decoder, so that its output does not depend on its batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.micro_batches import Pass
from rlhf_core.kernels.blocks import outputs_of_blocks
from rlhf_core.kernels.packing import Tokens, costs
from rlhf_core.models.encoding import Encoder, Exchange
from rlhf_core.models.padding import batches_of_similar_length, pad_right
from rlhf_core.models.trunk import Trunk


@dataclass(frozen=True)
class Reading:
    """What a classifier makes of some sequences, in fp32."""

    logits: Tensor  # [sequences, classes]
    states: list[Tensor]  # if they were asked for, each sequence's hidden states [tokens, width] at one layer


class Classifier:
    """A transformers classifier on the device. A decoder on the fast path runs packed; any other model runs padded."""

    def __init__(
        self, model: Any, encoder: Encoder, hardware: Hardware, *, trainable: bool = False, defer: bool = False
    ) -> None:
        hardware.place(model, trainable=trainable, defer=defer)
        self.model = model
        self.encoder = encoder
        self.hardware = hardware
        self._pad_token = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.trunk = Trunk(model, hardware) if is_decoder(model) else None
        if self.trunk is not None:
            self.trunk.speed_up(self._probe)

    def passes(self, items: Sequence[Sequence[Tokens]]) -> list[Pass]:
        """This process's training passes over the items. The sequences of one item stay in one pass."""
        item_costs = self.trunk.costs(items) if self.trunk else costs(items, share=False)
        return self.hardware.passes(item_costs)

    def logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """The logits [sequences, classes], in fp32."""
        training = torch.is_grad_enabled()
        if self.trunk is not None and self.trunk.fast:
            # In training, smaller passes would save nothing: all their activations are kept anyway.
            parts = [slice(None)] if training else self.trunk.parts(sequences)
            return torch.cat([self._packed_logits(self.trunk, sequences[part]) for part in parts])
        return self.read_padded(sequences).logits

    def read_padded(self, sequences: Sequence[Tokens], depth: float | None = None) -> Reading:
        """Read the sequences in padded batches. With a `depth`, keep the states from that share of the way up."""
        budget = 0 if self._pad_token is None else self.hardware.settings.micro_batch_tokens
        batches = list(batches_of_similar_length(sequences, budget))
        if self.hardware.sharded and torch.is_grad_enabled():
            batches = [list(range(len(sequences)))]  # every process must run the layers the same number of times

        logits = []
        states = {}
        for batch in batches:
            rows = [sequences[index] for index in batch]
            if depth is None:
                logits.append(self._padded_logits(rows))
                continue
            with outputs_of_blocks(self.model) as layers:
                logits.append(self._padded_logits(rows))
            layer = layers[round(depth * len(layers)) - 1]
            for index, padded in zip(batch, layer.float().unbind(), strict=True):
                states[index] = padded[: len(sequences[index])]
        order = torch.tensor([index for batch in batches for index in batch]).argsort()
        return Reading(torch.cat(logits)[order], [states[index] for index in sorted(states)])

    def _probe(self, exchanges: Sequence[Exchange]) -> Tensor:
        """The output that `Trunk.speed_up` compares between the plain and the fast path."""
        return self.logits([exchange.inputs for exchange in exchanges])

    def _packed_logits(self, trunk: Trunk, sequences: Sequence[Tokens]) -> Tensor:
        """The logits on the fast path, where each sequence is scored from the hidden state of one token."""
        pooled = []
        start = 0
        for sequence in sequences:
            pooled.append(start + _pooled_position(sequence, self._pad_token))
            start += len(sequence)
        head = self.model.score
        hidden = trunk.hidden(sequences, pooled)
        return head(hidden.to(head.weight.dtype)).float()

    def _padded_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        rows = {
            "input_ids": pad_right(sequences, self._pad_token or 0),
            "attention_mask": pad_right([[1] * len(sequence) for sequence in sequences], 0),
        }
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            rows["token_type_ids"] = pad_right([self.encoder.token_types(sequence) for sequence in sequences], 0)
        inputs = {name: torch.tensor(values, device=self.hardware.device) for name, values in rows.items()}
        with self.hardware.running(self.model):
            logits = self.model(**inputs).logits
        return logits.float().reshape(len(sequences), -1)  # a model with code of its own may give [sequences]


def _pooled_position(sequence: Tokens, pad_token: int | None) -> int:
    """The position from which transformers takes a decoder's score: that of the last token that is not its pad token.

    Following it, even where a text ends in an EOS that is also the pad token, keeps our scores equal to those of the
    exported model.
    """
    for position in reversed(range(len(sequence))):
        if sequence[position] != pad_token:
            return position
    return 0


def is_decoder(model: Any) -> bool:
    """Whether a classifier is built on a decoder. transformers gives those one linear layer named `score`."""
    return isinstance(getattr(model, "score", None), torch.nn.Linear)
