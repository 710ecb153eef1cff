"""The interface between a policy and whatever samples its answers.

The recipe's `hardware.generator` names a subclass of `Generator`: a built-in one, or a user's as `FILE.py:NAME`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from rlhf_core.distributed.settings import GENERATORS
from rlhf_core.errors import InputError, brief
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.kernels.histories import Histories
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.decoder import Decoder

StopReason = Literal["stop", "length"]  # a stop token was drawn, or `max_new_tokens` was reached


@dataclass(frozen=True)
class GenerationRequest:
    """A batch of prompts, each of which is to get one response."""

    prompts: Sequence[Tokens]
    seeds: Sequence[int]  # one for each prompt, so that a response need not depend on its batch
    max_new_tokens: int
    stop_tokens: Sequence[int]  # any of these ends a response, and is its last token
    value_head: nn.Module | None = None  # a critic's layer on the policy's hidden states; see `Generation.values`
    served: TokenChoice | None = None  # in place of the whole softmax. Only a generator that `can_serve` it is asked
    # These two only save time in an episode of several turns, and a generator may ignore them.
    histories: Histories | None = None  # where to find and to leave each conversation's cache
    on_stop: Callable[[int, Tokens], None] | None = None  # takes a row's response as soon as it stops


@dataclass(frozen=True)
class Generation:
    """One sampled response. `log_probs`, `entropies` and `values` have one number for each token."""

    tokens: Sequence[int]  # at least one
    log_probs: Tensor | Sequence[float]  # under the distribution that was sampled, after temperature
    stop_reason: StopReason
    policy_version: int  # of the weights that wrote it

    entropies: Tensor | Sequence[float] | None = None  # without them, entropy is estimated from `log_probs`
    values: Tensor | Sequence[float] | None = None  # only a generator that `is_exact` is asked for them


class Generator(ABC):
    """Samples responses from one policy.

    `decoder.model` is the policy's transformers model, which training updates in place, and `decoder.head.temperature`
    is the temperature to sample at. With several processes, each has a generator and asks it for a share of the batch.
    """

    # True only if it computes as training does. Any other's samples are scored again, and the gap is corrected.
    is_exact: ClassVar[bool] = False
    # True if it samples outside this process. It then defines `start`, and gets whole batches and not shares.
    is_remote: ClassVar[bool] = False

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.policy_version = 0

    @abstractmethod
    def generate(self, request: GenerationRequest) -> list[Generation]:
        """Sample one response to each prompt, in order, from the whole softmax: with no top-k, top-p or penalty."""

    def can_serve(self, choice: TokenChoice) -> bool:
        """Whether it heeds this as a request's `served`. If not, the built-in generator writes those answers."""
        return False

    def start(self, request: GenerationRequest) -> Future[list[Generation]]:
        """Begin to `generate`, from the present weights. All processes call this, and the first gets the result."""
        raise NotImplementedError

    def check_tokenizer(self, tokenizer: Any) -> None:  # noqa: B027 - most generators have no tokenizer
        """Called once, with the policy's tokenizer. A generator that has its own raises if the two differ."""

    def update_weights(self, version: int) -> None:
        """Take the present weights of `decoder.model`, which are numbered `version`.

        A generator that keeps its own copy of the weights overrides this, to refresh the copy, and calls it too.
        """
        self.policy_version = version


def load_generator(name: str, decoder: Decoder) -> Generator:
    """Create the generator that `name` stands for, to sample from `decoder`."""
    plugin = GENERATORS.load(name)
    if not (isinstance(plugin.value, type) and issubclass(plugin.value, Generator)):
        raise InputError(
            f"`hardware.generator` is {plugin.name}, which is no generator. "
            "Make it a subclass of rlhf_core.generation.generator.Generator."
        )
    try:
        return plugin.value(decoder)
    except TypeError as error:
        raise InputError(
            f"The generator {plugin.name} could not be created ({brief(error)}). It must define `generate`, and its "
            "constructor must take the decoder alone."
        ) from error
