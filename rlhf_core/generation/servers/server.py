"""What vLLM and SGLang have in common: the requests that any inference server must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from rlhf_core.distributed.settings import ServerSettings
from rlhf_core.errors import InputError, PassingFault, brief
from rlhf_core.generation.generator import GenerationRequest
from rlhf_core.generation.servers.connection import Body, Connection
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.kernels.packing import Tokens

# Sent with every request, since a server otherwise takes these from its options or from the model's files.
WHOLE_SOFTMAX = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "n": 1,
}


def sampling_fields(request: GenerationRequest, temperature: float) -> Body:
    """How a server is to choose tokens: as the request's `served` says, or else from the whole softmax."""
    served = request.served
    if served is None:
        return WHOLE_SOFTMAX | {"temperature": temperature}
    return WHOLE_SOFTMAX | asdict(served) | {"top_k": served.top_k or WHOLE_SOFTMAX["top_k"]}


@dataclass(frozen=True)
class Completion:
    """A response as the server gave it."""

    tokens: Tokens
    log_probs: tuple[float, ...]
    was_aborted: bool


class Server(ABC):
    """One server's HTTP interface. A subclass knows its routes and the form of its requests."""

    completion_route: ClassVar[str]
    log_prob_advice: ClassVar[str]  # how to start it so that its log-probabilities are those that it samples from

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.connection = Connection(settings)
        self.name = self.connection.name

    def complete(
        self, request: GenerationRequest, temperature: float, adapter: str | None, concurrency: int
    ) -> list[Completion]:
        """Sample one response to each prompt, through the loaded adapter of that name if one is given."""
        rows = range(len(request.prompts))
        bodies = [self.completion_body(request, row, temperature, adapter) for row in rows]
        responses = self.connection.post_all(self.completion_route, bodies, concurrency)
        try:
            completions = [self.read_completion(response.json()) for response in responses]
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{self.name} gave no token ids with log-probabilities ({brief(error)}).") from error
        for completion in completions:
            self._require_whole(completion, request)
        return completions

    def _require_whole(self, completion: Completion, request: GenerationRequest) -> None:
        if completion.was_aborted:
            raise PassingFault(f"{self.name} aborted an answer")
        length = len(completion.tokens)
        has_stopped = length > 0 and completion.tokens[-1] in request.stop_tokens
        if not has_stopped and length != request.max_new_tokens:
            raise InputError(
                f"{self.name} ended an answer after {length} of {request.max_new_tokens} tokens, and not at one of the "
                "policy's stop tokens. Its context may be too short, or it may have stop tokens of its own."
            )

    def can_serve(self, choice: TokenChoice) -> bool:
        """Whether it chooses tokens so just as transformers does."""
        return True

    def tokenize(self, text: str) -> Sequence[int]:
        response = self.connection.post("/tokenize", {"prompt": text, "add_special_tokens": False})
        return self.connection.read(response, "tokens")

    @abstractmethod
    def check_setup(self) -> None:
        """Raise if the server's options would change its samples, and warn of any other danger."""

    @abstractmethod
    def completion_body(self, request: GenerationRequest, row: int, temperature: float, adapter: str | None) -> Body:
        """The JSON that asks for a response to prompt number `row`. A temperature of 0 is greedy."""

    @abstractmethod
    def read_completion(self, reply: Any) -> Completion:
        """Read the JSON that answers `completion_body`."""

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Replace the model's weights by those in a transformers folder, and forget all cached prompts."""

    @abstractmethod
    def load_adapter(self, name: str, folder: Path) -> None:
        """Load the LoRA adapter in a PEFT folder, under a name that has not been used before."""

    @abstractmethod
    def unload_adapter(self, name: str) -> None:
        """Free the memory of a loaded adapter."""
