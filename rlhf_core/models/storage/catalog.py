"""Turning the name of a model into its files."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rlhf_core.models.storage.files import MEMBER
from rlhf_core.models.storage.finding import find_config, find_model
from rlhf_core.models.storage.source import ModelSource

# A Hub name keeps the commit that it first had, so that it cannot change between the stages of one command.
find_on_hub = cache(find_model)


@dataclass(frozen=True)
class ImplicitTraining:
    """How a policy was trained by DPO, which is what its implicit reward is computed from."""

    reference: str  # the name of the reference policy
    beta: float


class ModelCatalog:
    """Knows folders and Hub ids. A workspace's catalog also knows stored versions, such as `demo/policy:2`."""

    def resolve(self, name: str) -> ModelSource:
        """The model's files, downloaded if need be."""
        if Path(name).expanduser().exists():
            return find_model(name)
        return find_on_hub(name)

    def config_folder(self, name: str) -> Path:
        """The folder with the model's configuration. No weights are downloaded from the Hub."""
        return find_config(name)

    def config_folders(self, name: str) -> list[Path]:
        """Like `config_folder`, but an ensemble gives the folder of each of its models."""
        folder = self.config_folder(name)
        return sorted(folder.glob(f"{MEMBER}*")) or [folder]

    def implicit_training(self, name: str) -> ImplicitTraining | None:
        """None unless the policy is known to have been trained by DPO."""
        return None
