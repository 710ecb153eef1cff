"""What an algorithm that samples nothing learns from."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.records import Comparison
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Scorer
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class OfflineSource:
    """The stored comparisons, with the policy to train on them and its frozen reference."""

    policy: Policy
    reference: Policy
    comparisons: Sequence[Comparison]
    settings: OptimizeSettings
    seed: int
    reporter: Reporter = SILENT
    reward: Scorer | None = None  # the round's or, for an algorithm that needs none, its own implicit reward
