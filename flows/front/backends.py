"""The servers that generate. Each runs one version on a loopback port, and lives no longer than the front."""

import json
import os
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from threading import Event
from typing import Any, Literal

import httpx
import torch

from rlhf_core.data.records import Prompt
from rlhf_core.data.system_prompts import with_default_system
from rlhf_core.data.tools import with_arguments_as_text
from rlhf_core.errors import RlhfError
from rlhf_core.generation.served_model import ServedModel
from rlhf_core.kernels.precision import has_fast_bf16
from rlhf_core.runtime.tether import last_words, start_tethered

ServerKind = Literal["transformers", "vllm", "sglang"]
SECONDS_TO_START = 1800
_COMMANDS = {
    "transformers": ["transformers", "serve"],
    "vllm": ["vllm", "serve"],
    "sglang": ["sglang", "serve", "--model-path"],
}
_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
# The fields of a request that are passed on as they are. Others could change the template or load code.
_PASSED_ON = (
    "stream stream_options stop seed presence_penalty frequency_penalty logit_bias logprobs top_logprobs "
    "response_format tool_choice parallel_tool_calls"
).split()


@dataclass(frozen=True)
class ServerChoice:
    """Which program generates, and further options for its command."""

    kind: ServerKind = "transformers"
    options: Sequence[str] = ()

    def command(self, folder: Path, port: int) -> list[str]:
        has_slow_bf16 = not torch.cuda.device_count() and not has_fast_bf16(torch.device("cpu"))
        precision = ["--dtype", "float32"] if has_slow_bf16 else []
        return [
            *_COMMANDS[self.kind],
            str(folder),
            *precision,
            *self.options,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]


class VersionServer:
    """One version's server, which is started at once."""

    def __init__(self, version: str, model: ServedModel, server: ServerChoice, log: Path) -> None:
        self.version = version
        self.model = model
        self.busy = 0  # requests under way
        self._server = server
        self._log = log
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        programs = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        log.parent.mkdir(exist_ok=True)
        environment = _VARIABLES | os.environ | {"PATH": programs}
        self._process = start_tethered(server.command(model.folder, port), environment, log)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self, stopping: Event) -> None:
        """Return once it has answered a request, or stop it and raise `RlhfError`."""
        deadline = time.monotonic() + SECONDS_TO_START
        while self.is_running and time.monotonic() < deadline and not stopping.wait(0.25):
            try:
                reply = httpx.post(
                    self.completions, json=self.request("Hello", {"max_tokens": 1}), timeout=600, trust_env=False
                )
            except httpx.TransportError:
                continue
            if reply.is_success:
                return
            if reply.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                self.stop()
                raise RlhfError(f"The server of {self.version} does not answer ({reply.text[:300]}). See {self._log}.")
        self.stop()
        raise RlhfError(f"The server of {self.version} did not start ({last_words(self._log)}). See {self._log}.")

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()  # at this, the tether ends the server
        self._process.wait()

    @property
    def completions(self) -> str:
        return f"{self.url}/v1/chat/completions"

    def request(self, prompt: Prompt, asked: dict[str, Any]) -> dict[str, Any]:
        """Return the request that has it answer as the version was tested, except for what the client has `asked`."""
        model = self.model
        turns, tools = model.encoder.template.as_turns(with_default_system(prompt, model.sampling.system))
        body = {name: asked[name] for name in _PASSED_ON if asked.get(name) is not None}
        body |= {"model": str(model.folder), "messages": with_arguments_as_text(turns)}
        limit = asked.get("max_completion_tokens") or asked.get("max_tokens") or model.max_new_tokens
        optional = {"tools": tools, "max_tokens": limit, "chat_template_kwargs": model.sampling.chat_template_kwargs}
        body |= {name: value for name, value in optional.items() if value}
        choice = replace(
            model.token_choice, **{key: asked[key] for key in ("temperature", "top_p") if asked.get(key) is not None}
        )
        if self._server.kind == "transformers":  # whose `temperature` would not make a greedy model sample
            body = {name: value for name, value in body.items() if (name, value) != ("frequency_penalty", 0)}
            options = choice.as_generation_config() | {"eos_token_id": model.stop_tokens}
            return body | {"generation_config": json.dumps(options)}
        return body | asdict(choice) | {"top_k": choice.top_k or -1, "stop_token_ids": model.stop_tokens}
