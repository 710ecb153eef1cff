"""How each policy of a test is run, so that it answers as it does when it is served."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.data.system_prompts import with_other_system, without_system
from rlhf_core.data.transcripts import Answer
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.episodes.types import Environment
from rlhf_core.generation.policy import Policy, stored_sampling
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.source import ModelSource, read_notes
from rlhf_core.rounds.setup import RoundPolicies, Setup
from rlhf_core.runtime.reporter import Reporter

ANSWERS_AT_ONCE = 256


@dataclass(frozen=True)
class Contender:
    """A policy and the way to run it, as plain data, so that worker processes can load it."""

    source: ModelSource
    sampling: Sampling
    edit_prompt: Callable[[Prompt], Prompt] | None = None
    is_foreign: bool = False  # it may have another architecture and other habits than the round's policy
    least_limit: int = 0  # on the tokens of an answer. Its own may be higher

    def load(self, hardware: Hardware) -> Policy:
        policy = Policy.load(self.source, self.sampling, hardware)
        policy.edit_prompt = self.edit_prompt or policy.edit_prompt
        if self.is_foreign:
            policy.serving_limit = max(policy.serving_limit or 0, self.least_limit)
            if hardware.settings.uses_a_server:  # that holds the round's architecture
                policy.generator_name = "built-in"
        return policy

    def answer(
        self,
        prompts: Sequence[PromptRow],
        seed: int,
        hardware: Hardware,
        reporter: Reporter,
        environment: Environment | None,
    ) -> dict[int, Answer]:
        """Its answers as it is served, by the index of their prompts. A prompt that it cannot read gets none."""
        policy = self.load(hardware)
        rows = [row for row, room in enumerate(policy.room_after([one.prompt for one in prompts])) if room > 0]
        texts: list[Answer] = []
        for start in range(0, len(rows), ANSWERS_AT_ONCE):
            reporter.progress("Answering", start, len(rows))
            part = [prompts[row] for row in rows[start : start + ANSWERS_AT_ONCE]]
            texts += [one.said for one in play(policy, part, seed, "served", first=start, environment=environment)]
        reporter.progress("Answering", len(rows), len(rows))
        return dict(zip(rows, texts, strict=True))


def as_in_recipe(setup: Setup, model: str) -> Contender:
    return Contender(setup.catalog.resolve(model), setup.sampling)


def as_its_files_say(setup: Setup, model: str, system: str | None = None) -> Contender:
    """A model from outside the round. Only what `policy.serving` sets applies to it. `system` replaces any prompt's."""
    source = setup.catalog.resolve(model)
    sampling = stored_sampling(source) if read_notes(source.folder, "policy") else setup.sampling
    sampling = sampling.model_copy(update={"serving": setup.recipe.policy.serving, "system": None})
    edit = None if system is None else partial(with_other_system, system=system)
    return Contender(source, sampling, edit, is_foreign=True, least_limit=setup.sampling.serving.max_new_tokens or 0)


def in_round(setup: Setup, policies: RoundPolicies, model: str) -> Contender:
    """One of a round's policies. The original and the candidate are run as the recipe says."""
    if model != policies.champion or model == policies.original:
        return as_in_recipe(setup, model)
    champion = as_its_files_say(setup, model) if policies.is_challenger else as_in_recipe(setup, model)
    return with_its_own_system(setup, champion)


def with_its_own_system(setup: Setup, contender: Contender) -> Contender:
    """A trained policy keeps the system prompt that it ships with, or lacks one, whatever `policy.system` is now."""
    if not read_notes(contender.source.folder, "policy"):
        return contender
    system = setup.recipe.policy.system
    edit = partial(without_system, only=system) if system else None
    return replace(contender, sampling=contender.sampling.model_copy(update={"system": None}), edit_prompt=edit)
