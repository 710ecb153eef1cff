"""The generator that samples through an inference server.

A round's policies take turns on one server. So before it samples, each sees to it that the server holds its weights.
Only the first process talks to the server, and the others help it to gather the weights and to check the answers.
"""

from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar
from uuid import uuid4
from weakref import WeakKeyDictionary

from rlhf_core.distributed.settings import ServerSettings
from rlhf_core.errors import InputError, PassingFault
from rlhf_core.generation.generator import Generation, GenerationRequest, Generator
from rlhf_core.generation.servers import checks
from rlhf_core.generation.servers.process import clear_on_release, ensure_running
from rlhf_core.generation.servers.server import Server
from rlhf_core.generation.servers.transfers import Transfers, share
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.adapters import adapters_off, has_adapters
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.storage.adapter_folders import ADAPTER_FOLDER, save_adapter
from rlhf_core.models.storage.saving import save_weights
from rlhf_core.runtime.background import in_background

_base_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # for each model, of the weights under its adapters


@dataclass(frozen=True)
class Weights:
    """The names under which a policy's present weights are sent. No two different sets of weights share a name."""

    whole: str
    adapter: str | None


@dataclass
class ServerState:
    """What this process knows of a server."""

    serving: Weights | None = None
    probe: checks.WeightsCheck | None = None  # its answer when it last got new weights
    sampling: Future[list[Generation]] | None = None  # its latest batch, which may not be finished


@cache
def _state_of(settings: ServerSettings) -> ServerState:
    return ServerState()


class ServerGenerator(Generator):
    """A subclass names the kind of server."""

    is_remote = True
    server_class: ClassVar[type[Server]]

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        settings = decoder.hardware.settings.server
        assert settings is not None
        self._group = decoder.hardware.group
        if self._group.size == 1:  # a stage's workers leave that to the process that started them
            ensure_running(decoder.hardware.settings)
        self._server = self.server_class(settings)
        self._state = _state_of(settings)
        self._transfers = Transfers(settings)
        self._name = self._new_name()
        self._base_name = _base_names.setdefault(decoder.model, self._new_name())
        self._probe_prompt: Tokens = ()
        self._has_checked_sampling = False

    def check_tokenizer(self, tokenizer: Any) -> None:
        self._probe_prompt = tuple(tokenizer(checks.TEXT)["input_ids"][:1])
        if self._group.is_main:
            self._server.check_setup()
            checks.require_same_tokenizer(self._server, tokenizer)

    def can_serve(self, choice: TokenChoice) -> bool:
        return self._server.can_serve(choice)

    def update_weights(self, version: int) -> None:
        """The weights are sent only when this policy next samples."""
        super().update_weights(version)
        self._name = self._new_name()

    def _new_name(self) -> str:
        return self._group.broadcast(f"step-{self.policy_version}-{uuid4().hex}")

    def generate(self, request: GenerationRequest) -> list[Generation]:
        return self.start(request).result()

    def start(self, request: GenerationRequest) -> Future[list[Generation]]:
        if self._state.sampling is not None:
            wait([self._state.sampling])  # it must be finished by the weights that began it
        weights = self._weights()
        self._serve(weights)
        if not self._has_checked_sampling:
            checks.require_same_sampling(self._server, self.decoder, self._probe_prompt, weights.adapter)
            checks.require_same_on_real_prompts(self._server, self.decoder, request, weights.adapter)
            self._has_checked_sampling = True
        version = self.policy_version
        self._state.sampling = in_background(
            lambda: self._sample(request, weights, version) if self._group.is_main else []
        )
        return self._state.sampling

    def _weights(self) -> Weights:
        if not has_adapters(self.decoder.model):
            return Weights(self._name, adapter=None)
        if self.decoder.trunk.without_adapters:
            return Weights(self._base_name, adapter=None)
        if self._server.settings.adapters:
            return Weights(self._base_name, adapter=self._name)
        return Weights(self._name, adapter=None)

    def _serve(self, weights: Weights) -> None:
        """Send whatever the server lacks of these weights, and check the result."""
        state = self._state
        if state.serving is None and self._group.size == 1:
            ensure_running(self.decoder.hardware.settings)
        has_whole = self._group.from_first(lambda: self._still_holds(weights.whole))
        if has_whole and state.serving == weights:
            return
        state.serving = None
        if not has_whole:
            self._send_whole(weights.whole)
        if weights.adapter and self._group.from_first(lambda: weights.adapter not in self._transfers.names("adapter")):
            self._send_adapter(weights.adapter)

        prompt = self._probe_prompt
        state.probe = checks.check_transfer(self._server, self.decoder, prompt, weights.adapter, last=state.probe)
        state.serving = weights

    def _still_holds(self, whole: str) -> bool:
        """Whether those whole weights were the last ones sent, and nobody has restarted the server or replaced them."""
        serving = self._state.serving
        probe = self._state.probe
        if serving is None or probe is None or serving.whole != whole or whole not in self._transfers.names("weights"):
            return False
        self._state.serving = None  # in case the server does not answer
        with suppress(InputError):  # a restarted server does not know the adapter
            if checks.greedy_answer(self._server, probe.prompt, serving.adapter) == probe.completion:
                self._state.serving = serving
        return self._state.serving is not None

    def _send_whole(self, name: str) -> None:
        model = self.decoder.model
        dtype = self.decoder.hardware.dtype
        folder = self._transfers.path("weights", name)
        if self._group.is_main:
            self._unload_adapters()
            self._transfers.remove("weights")
            clear_on_release(self._server.settings)
        with adapters_off(model) if name == self._base_name else nullcontext():
            save_weights(model, folder, self._group, dtype, computed_in=dtype)
        if self._group.is_main:
            share(folder)
            try:
                self._server.load_weights(folder)
            except PassingFault as fault:
                raise PassingFault(f"{fault}. It must run the policy's model, and be able to read {folder}") from fault

    def _send_adapter(self, name: str) -> None:
        folder = self._transfers.path("adapter", name)
        if self._group.is_main:
            self._unload_adapters()
        save_adapter(self.decoder.model, self._base_name, folder, self._group, self.decoder.hardware.dtype)
        if self._group.is_main:
            share(folder)
            self._server.load_adapter(name, folder / ADAPTER_FOLDER)

    def _unload_adapters(self) -> None:
        for name in self._transfers.names("adapter"):
            with suppress(InputError):  # a restarted server does not know it
                self._server.unload_adapter(name)
        self._transfers.remove("adapter")

    def _sample(self, request: GenerationRequest, weights: Weights, version: int) -> list[Generation]:
        concurrency = self.decoder.hardware.settings.sampling_rows
        completions = self._server.complete(request, self.decoder.head.temperature, weights.adapter, concurrency)
        assert self._state.probe is not None
        is_in_folder = weights.whole in self._transfers.names("weights")
        if not is_in_folder or not checks.still_answers(self._server, self._state.probe, weights.adapter):
            raise PassingFault(f"{self._server.name} was sent other weights as it sampled. Give each run its own")
        generations = []
        for completion in completions:
            has_stopped = completion.tokens[-1] in request.stop_tokens
            generations.append(
                Generation(completion.tokens, completion.log_probs, "stop" if has_stopped else "length", version)
            )
        return generations
