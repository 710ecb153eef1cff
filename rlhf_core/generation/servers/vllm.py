"""vLLM's HTTP interface, as of version 0.35."""

import ipaddress
import socket
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rlhf_core.distributed.settings import VLLM_IS_OPEN
from rlhf_core.errors import InputError, PassingFault
from rlhf_core.generation.generator import GenerationRequest
from rlhf_core.generation.servers.connection import Body
from rlhf_core.generation.servers.generator import ServerGenerator
from rlhf_core.generation.servers.server import Completion, Server, sampling_fields


class VLLM(Server):
    completion_route = "/v1/completions"
    log_prob_advice = "Start it with `--logprobs-mode processed_logprobs --generation-config vllm`."

    def check_setup(self) -> None:
        require_private_address(self.settings.url)
        self.connection.get("/health")

    def completion_body(self, request: GenerationRequest, row: int, temperature: float, adapter: str | None) -> Body:
        return sampling_fields(request, temperature) | {
            "model": adapter,  # None is the model itself
            "prompt": list(request.prompts[row]),
            "max_tokens": request.max_new_tokens,
            "seed": request.seeds[row],
            "stop_token_ids": list(request.stop_tokens),
            "ignore_eos": True,  # `stop_token_ids` still end an answer
            "watermarking": False,
            "logprobs": 0,
            "return_token_ids": True,
        }

    def read_completion(self, reply: Any) -> Completion:
        (choice,) = reply["choices"]
        if choice["finish_reason"] == "abort":
            return Completion(tokens=(), log_probs=(), was_aborted=True)
        return Completion(
            tokens=tuple(map(int, choice["token_ids"])),
            log_probs=tuple(map(float, choice["logprobs"]["token_logprobs"])),
            was_aborted=False,
        )

    def load_weights(self, folder: Path) -> None:
        self.connection.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if not self.connection.read(self.connection.post("/reset_prefix_cache"), "success"):
            raise PassingFault(f"{self.name} is answering other requests, and so keeps its old weights' cache")

    def load_adapter(self, name: str, folder: Path) -> None:
        self.connection.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.connection.post("/v1/unload_lora_adapter", {"lora_name": name})


class VLLMGenerator(ServerGenerator):
    server_class = VLLM


def require_private_address(url: str) -> None:
    """Raise InputError if the host of this address is on the public internet."""
    host = urlsplit(url).hostname
    try:
        addresses = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except socket.gaierror:  # the first request reports it
        return
    if any(address.is_global for address in addresses):
        raise InputError(f"{host} is a public address. {VLLM_IS_OPEN} Use a private network, or an SSH tunnel.")
