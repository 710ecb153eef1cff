"""SGLang's HTTP interface, as of version 1.0.1."""

from pathlib import Path
from typing import Any

from rlhf_core.errors import InputError
from rlhf_core.generation.generator import GenerationRequest
from rlhf_core.generation.servers.connection import Body
from rlhf_core.generation.servers.generator import ServerGenerator
from rlhf_core.generation.servers.server import WHOLE_SOFTMAX, Completion, Server, sampling_fields
from rlhf_core.generation.serving import TokenChoice

OVERRIDDEN_DEFAULTS = {*WHOLE_SOFTMAX, "temperature", "max_new_tokens", "sampling_seed", "stop_token_ids", "ignore_eos"}


class SGLang(Server):
    completion_route = "/generate"
    log_prob_advice = "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB."

    def check_setup(self) -> None:
        defaults = self.connection.read(self.connection.get("/model_info"), "preferred_sampling_params") or {}
        remaining = sorted(set(defaults) - OVERRIDDEN_DEFAULTS)
        if remaining:
            raise InputError(
                f"{self.name} adds {', '.join(remaining)} to every request, so it would not sample from the policy. "
                "Start it without `--preferred-sampling-params`."
            )

    def can_serve(self, choice: TokenChoice) -> bool:
        """Its repetition penalty leaves the prompt's tokens out, and that of transformers does not."""
        return choice.repetition_penalty == 1

    def completion_body(self, request: GenerationRequest, row: int, temperature: float, adapter: str | None) -> Body:
        sampling = sampling_fields(request, temperature) | {
            "max_new_tokens": request.max_new_tokens,
            "sampling_seed": request.seeds[row],
            "stop_token_ids": list(request.stop_tokens),
            "ignore_eos": not request.stop_tokens,  # in SGLang this also ignores `stop_token_ids`
        }
        body = {"input_ids": list(request.prompts[row]), "sampling_params": sampling, "return_logprob": True}
        return body | {"lora_path": adapter} if adapter else body

    def read_completion(self, reply: Any) -> Completion:
        details = reply["meta_info"]
        if details["finish_reason"]["type"] == "abort":
            return Completion(tokens=(), log_probs=(), was_aborted=True)
        sampled = details["output_token_logprobs"]
        return Completion(
            tokens=tuple(int(token) for _, token, _ in sampled),
            log_probs=tuple(float(log_prob) for log_prob, _, _ in sampled),
            was_aborted=False,
        )

    def load_weights(self, folder: Path) -> None:
        self.connection.post("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})

    def load_adapter(self, name: str, folder: Path) -> None:
        self.connection.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.connection.post("/unload_lora_adapter", {"lora_name": name})


class SGLangGenerator(ServerGenerator):
    server_class = SGLang
