"""Identifying and loading the judges that are reward models or classifiers: `kind: model` and `kind: holdout`."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.model import ModelScorer
from rlhf_core.judges.pairwise import PairwiseComparer
from rlhf_core.judges.settings import HoldoutJudge, ModelJudge
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.reward.ensemble import kind_of, load_reward
from rlhf_core.reward.model import RewardModel
from rlhf_core.runtime.hashing import digest

_DEFAULT_OPTIONS = (None, "auto", None)  # of `label`, `format` and `max_length`


def load_model_scorer(source: ModelSource, settings: ModelJudge, hardware: Hardware, *, raw: bool = False) -> Scorer:
    """Load a reward model, an ensemble or a classifier as a scorer."""
    model = load_reward(
        source, hardware, settings.label, settings.format, settings.max_length, sees_reasoning=settings.sees_reasoning
    )
    return ModelScorer(model, raw)


def load_model_judge(source: ModelSource, settings: ModelJudge, hardware: Hardware, *, raw: bool) -> Scorer | Comparer:
    """Load a model as a comparer if its folder says that it is pairwise, and otherwise as a scorer."""
    if kind_of(source.folder) == "pairwise":
        return PairwiseComparer(RewardModel.load(source, hardware, sees_reasoning=settings.sees_reasoning))
    return load_model_scorer(source, settings, hardware, raw=raw)


class ModelKind(JudgeKind[ModelJudge]):
    """`kind: model`. Its identity is that of its weights, with a hash of any options that are not the defaults."""

    gets_whole_replies = True  # a model that was trained here knows whether it learned to read the reasoning

    def identify(self, catalog: ModelCatalog) -> Judge:
        settings = self.settings
        source = catalog.resolve(settings.model)
        identity = source.identity
        options = (settings.label, settings.format, settings.max_length)
        if options != _DEFAULT_OPTIONS:
            identity += f" ({digest(options)[:8]})"
        return Judge(settings, source.name, identity, gives_scores=kind_of(source.folder) != "pairwise")

    def load(self, context: JudgeContext) -> Scorer | Comparer:
        source = context.catalog.resolve(self.settings.model)
        return load_model_judge(source, self.settings, context.hardware, raw=context.raw)

    def worker_loader(self, catalog: ModelCatalog) -> Callable[[Hardware], Scorer]:
        # The files are found here, so that the other processes need no catalog.
        return partial(load_model_scorer, catalog.resolve(self.settings.model), self.settings)


class HoldoutKind(JudgeKind[HoldoutJudge]):
    """`kind: holdout`. It has no weights until a round trains it, and from then on it is used as a `model` judge."""

    def identify(self, catalog: ModelCatalog) -> NoReturn:
        raise _not_trained()

    def load(self, context: JudgeContext) -> NoReturn:
        raise _not_trained()


def _not_trained() -> InputError:
    return InputError("A `holdout` judge exists only once a round has trained it. Give that model as `kind: model`.")
