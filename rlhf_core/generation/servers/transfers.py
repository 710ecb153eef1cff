"""The folder through which weights travel to a server.

It holds only what the server holds: one subfolder of whole weights, and at most one adapter. So every process that
shares the folder can tell when another has replaced the server's weights.
"""

from pathlib import Path
from typing import Literal, get_args

from huggingface_hub import cached_assets_path

from rlhf_core.distributed.settings import ServerSettings
from rlhf_core.errors import InputError, brief
from rlhf_core.runtime.atomic import remove
from rlhf_core.runtime.hashing import digest

TransferKind = Literal["weights", "adapter"]


class Transfers:
    def __init__(self, settings: ServerSettings) -> None:
        parent = Path(settings.folder).resolve() if settings.folder else cached_assets_path("rlhf-pipeline", "servers")
        self.folder = parent / f"server-{digest(settings.url)[:12]}"
        if not settings.is_on_this_machine and not parent.is_dir():
            raise InputError(f"`hardware.server.folder` is {parent}, which is no folder. Is the share mounted?")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"`hardware.server.folder` cannot hold the weights ({brief(error)}).") from error
        self.hang_marker = self.folder / "hung"  # tells the process that started the server to restart it

    def path(self, kind: TransferKind, name: str) -> Path:
        return self.folder / kind / name

    def names(self, kind: TransferKind) -> list[str]:
        """What the server was last sent of this kind."""
        return [path.name for path in (self.folder / kind).glob("*")]

    def remove(self, kind: TransferKind) -> None:
        remove(self.folder / kind)

    def clear(self) -> None:
        for kind in get_args(TransferKind):
            self.remove(kind)


def share(folder: Path) -> None:
    """Let whoever may read the folder read its weights, which safetensors writes for their owner alone."""
    for path in folder.rglob("*.safetensors"):
        path.chmod(path.parent.stat().st_mode & 0o666)
