"""The `hardware` section of a recipe."""

import ipaddress
import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rlhf_core.plugins import PluginRegistry, locate_target
from rlhf_core.settings import Location, Section

SERVERS = {
    "sglang": "rlhf_core.generation.servers.sglang:SGLangGenerator",
    "vllm": "rlhf_core.generation.servers.vllm:VLLMGenerator",
}
GENERATORS = PluginRegistry("generator", {"built-in": "rlhf_core.generation.sampler:BuiltInGenerator"} | SERVERS)
THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
VLLM_IS_OPEN = "vLLM's routes for weights take no key, so whoever reaches it can replace its model and run code."

Host = Annotated[str, Field(pattern=r"^\w[\w.@:-]*$")]


class ServerSettings(Section):
    """`hardware.server`: the inference server that `hardware.generator` samples through."""

    url: str = Field(description="Such as `http://127.0.0.1:8000`. The server's weights are replaced.")
    command: str | None = Field(
        None, min_length=1, description="A shell command that starts it. Default: it is running already."
    )
    folder: Location | None = Field(
        None, description="For the weights, at the same path on both machines. Default: in Hugging Face's cache."
    )
    adapters: bool = Field(True, description="With LoRA, send only the adapter. `false` sends merged weights.")
    api_key_env: str | None = Field(None, description="The environment variable that holds its key.")
    timeout: float = Field(600, gt=0, description="Seconds for one answer or transfer, after which it counts as hung.")
    start_timeout: float = Field(900, gt=0, description="Seconds for `command` to start serving.")

    @field_validator("url")
    @classmethod
    def _server_root(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
            raise ValueError("give an address such as `http://127.0.0.1:8000`, with no user or password.")
        return url.rstrip("/").removesuffix("/v1")

    @field_validator("command")
    @classmethod
    def _keeps_vllm_private(cls, command: str | None) -> str | None:
        if command and re.search(r"\bvllm( +serve\b|\.entrypoints)", command):
            hosts = re.findall(r"--host[= ]+[\"']?([^\s\"']*)", command)
            if not hosts or _is_open_to_strangers(hosts[-1]):
                raise ValueError(f"give vLLM `--host 127.0.0.1`, or a private address. {VLLM_IS_OPEN}")
        return command

    @model_validator(mode="after")
    def _shares_a_folder(self) -> Self:
        if self.folder is None and not self.is_on_this_machine:
            raise ValueError("a server on another machine reads the weights from a shared folder. Give it as `folder`.")
        return self

    @property
    def is_on_this_machine(self) -> bool:
        return urlsplit(self.url).hostname in THIS_MACHINE


def _is_open_to_strangers(host: str) -> bool:
    """Whether a server that listens on this host is on every interface, or on a public one."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:  # a name, which is looked up when the server is first used
        return not host
    return address.is_unspecified or address.is_global


class HardwareSettings(Section):
    """Where and how a round computes: the device, the precision, the processes and ways to save memory."""

    device: str = Field("auto", description="`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU if there is one.")
    precision: Literal["auto", "fp32", "bf16"] = Field("auto", description="`auto` is bf16 where hardware has it.")
    micro_batch_tokens: int = Field(2048, gt=0, description="Tokens in one pass; gradients accumulate over passes.")
    sampling_rows: int = Field(128, gt=0, description="Answers sampled at once.")
    gradient_checkpointing: bool = Field(False, description="Computes activations twice, to keep fewer.")
    offload: bool = Field(False, description="Frozen models wait in the host's memory. Never run on a GPU.")
    share_prompts: bool | None = Field(None, description="Reads a prompt once for all its answers. Default: on a CPU.")
    processes: int = Field(1, gt=0, description="On each host. With GPUs, one for each.")
    nodes: int = Field(1, gt=0, description="Machines of a Ray cluster, or of a launcher's job.")
    ray: str | None = Field(None, min_length=1, description="A Ray cluster's address, `auto`, or `local` to start one.")
    hosts: tuple[Host, ...] = Field((), description="Further machines, as `ssh` names them. Ray is started on them.")
    strategy: Literal["ddp", "fsdp"] = Field("ddp", description="`fsdp` divides each model among the processes.")
    gather_to_sample: bool = Field(
        True, description="With `fsdp`. `false` gathers one block at a time, for every token: slow, but any size fits."
    )
    memory: float | None = Field(None, gt=0, description="GB that a round is checked against. Default: the device's.")
    host_memory: float | None = Field(None, gt=0, description="The same for each host's own memory, beside its GPUs.")
    decoding: Literal["auto", "shrinking", "fixed"] = Field(
        "auto", description="`shrinking` drops finished rows; `fixed` replays one CUDA graph, and is `auto` on a GPU."
    )
    generator: str = Field(
        "built-in", description="What samples answers: `built-in`, `sglang`, `vllm`, or your own as `FILE.py:NAME`."
    )
    server: ServerSettings | None = None

    @field_validator("generator")
    @classmethod
    def _known_generator(cls, name: str, info: ValidationInfo) -> str:
        GENERATORS.require_known(name)
        return locate_target(name, info)

    @model_validator(mode="after")
    def _known_device(self) -> Self:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise ValueError(f"`device` is {self.device!r:.40}. Give `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.")
        if self.world_size > 1 and self.device not in ("auto", "cpu", "cuda"):
            raise ValueError(f"several processes cannot share `device: {self.device}`. Give `cuda` or `cpu`.")
        if self.hosts and (self.ray or self.nodes > 1):
            raise ValueError("`hosts` makes a Ray cluster of its own. Remove it, or `ray` and `nodes`.")
        if self.ray and self.world_size == 1:
            raise ValueError("`ray` is for several processes. Raise `processes` or `nodes`, or remove it.")
        if self.ray == "local" and self.nodes > 1:
            raise ValueError("`ray: local` is one machine. Give a cluster's address, or remove `nodes`.")
        return self

    @model_validator(mode="after")
    def _server_is_given(self) -> Self:
        if self.uses_a_server and self.server is None:
            raise ValueError(f"`generator: {self.generator}` needs the server's address, as `server: {{url: ...}}`.")
        return self

    @property
    def uses_a_server(self) -> bool:
        return self.generator in SERVERS

    @property
    def node_count(self) -> int:
        return self.nodes + len(self.hosts)

    @property
    def world_size(self) -> int:
        """The number of processes on all hosts together."""
        return self.processes * self.node_count

    @property
    def joins_a_cluster(self) -> bool:
        """Whether the workers run on a Ray cluster that someone else has started."""
        return self.ray not in (None, "local")

    @property
    def shards(self) -> bool:
        """Whether models are divided among several processes."""
        return self.strategy == "fsdp" and self.world_size > 1
