"""The folder through which weights travel to a server.

It holds only what the server holds: one subfolder of whole weights, and at most one adapter. So every process that
shares the folder can tell when another has replaced the server's weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from huggingface_hub import cached_assets_path

from rlhf_core.atomic import remove
from rlhf_core.distributed.settings import ServerSettings
from rlhf_core.hashing import digest

Kind = Literal["weights", "adapter"]


class Transfers:
    def __init__(self, settings: ServerSettings) -> None:
        parent = Path(settings.folder).resolve() if settings.folder else cached_assets_path("rlhf-pipeline", "servers")
        self.folder = parent / f"server-{digest(settings.url)[:12]}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def path(self, kind: Kind, name: str) -> Path:
        return self.folder / kind / name

    def names(self, kind: Kind) -> list[str]:
        """What the server has been sent of this kind, and still holds."""
        return [path.name for path in (self.folder / kind).glob("*")]

    @contextmanager
    def sending(self, kind: Kind, name: str) -> Iterator[None]:
        """The block has the server load that subfolder. If it fails, the server is not taken to hold it."""
        try:
            for path in self.path(kind, name).rglob("*.safetensors"):
                path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read them
            yield
        except BaseException:
            self.remove(kind)
            raise

    def remove(self, kind: Kind) -> None:
        remove(self.folder / kind)

    def clear(self) -> None:
        for kind in get_args(Kind):
            self.remove(kind)
