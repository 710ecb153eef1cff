"""The `hardware` section of a recipe."""

import ipaddress
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rlhf_core.plugins import PluginRegistry, locate_target
from rlhf_core.settings import Location, Section

REMOTE_CODE = ContextVar("remote_code", default=False)  # `trust_remote_code`, which workers are handed as they start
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

    url: str = Field(description="The server listens here, as at `http://127.0.0.1:8000`. Its weights are replaced.")
    command: str | None = Field(None, min_length=1, description="This shell command starts it, unless it is running.")
    folder: Location | None = Field(
        None, description="Weights pass through this shared folder. By default it is in Hugging Face's cache."
    )
    adapters: bool = Field(True, description="With LoRA, only the adapter is sent. `false` sends merged weights.")
    api_key_env: str | None = Field(None, description="This environment variable holds the server's key.")
    timeout: float = Field(600, gt=0, description="It counts as hung if an answer or transfer takes this many seconds.")
    start_timeout: float = Field(900, gt=0, description="`command` has this many seconds to start serving.")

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

    device: str = Field(
        "auto", description="Models run on `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU if there is one."
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="Models compute in this type. `auto` is bf16 where the hardware has it."
    )
    micro_batch_tokens: int = Field(2048, gt=0, description="One pass holds this many tokens. Gradients add up.")
    sampling_rows: int = Field(128, gt=0, description="This many answers are sampled at once.")
    gradient_checkpointing: bool = Field(False, description="Activations are computed twice, to keep fewer.")
    offload: bool = Field(False, description="Frozen models wait in the host's memory.")
    share_prompts: bool | None = Field(
        None, description="Unless this is `false`, what prompts and answers share is read and cached once."
    )
    processes: int = Field(1, gt=0, description="Each host runs this many processes: with GPUs, one for each.")
    nodes: int = Field(1, gt=0, description="The Ray cluster, or the launcher's job, has this many machines.")
    ray: str | None = Field(None, min_length=1, description="Workers use Ray at this address, `auto` or a new `local`.")
    hosts: tuple[Host, ...] = Field((), description="Ray is started on these further machines, as `ssh` names them.")
    strategy: Literal["ddp", "fsdp"] = Field(
        "ddp", description="`ddp` copies each model to every process, and `fsdp` divides it."
    )
    gather_to_sample: bool = Field(
        True, description="With `fsdp`, `false` gathers a block at a time to sample. That is slow, but any size fits."
    )
    memory: float | None = Field(None, gt=0, description="A round must fit in this many GB, or else in the device's.")
    host_memory: float | None = Field(
        None, gt=0, description="A round must fit in this many GB of each host's own memory, beside its GPUs."
    )
    decoding: Literal["auto", "shrinking", "fixed"] = Field(
        "auto", description="`shrinking` drops finished rows; `fixed` replays one CUDA graph, and is `auto` on a GPU."
    )
    generator: str = Field(
        "built-in", description="Answers are sampled by `built-in`, `sglang`, `vllm`, or your own as `FILE.py:NAME`."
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


@contextmanager
def remote_code(*, trusted: bool) -> Iterator[None]:
    """Set whether models that load in this block may run the code that comes with them."""
    token = REMOTE_CODE.set(trusted)
    try:
        yield
    finally:
        REMOTE_CODE.reset(token)
