"""Settling how long answers may be, and which prompts then fit the policy. Nothing is cut unless the recipe asks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.data.splits.sides import Split
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.episodes.types import Environment
from rlhf_core.errors import InputError
from rlhf_core.generation.length_cap import serving_limit, training_cap
from rlhf_core.generation.policy import Policy, encoder_for, stored_sampling
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.encoding import Encoder
from rlhf_core.models.settings import Sampling, Serving
from rlhf_core.models.shortening import LONGER_POLICY, report_left_out
from rlhf_core.models.storage.loading import context_length, load_config, load_tokenizer
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import derive_seed
from rlhf_core.runtime.reporter import Reporter

TRIAL_PROMPTS = 32
PROMPTS_AT_ONCE = 1024
SHORTER_PROMPTS = f"{LONGER_POLICY} A lower `optimize.max_new_tokens` leaves more room."


def settle_cap(
    setup: Setup, start: str, rows: Sequence[PromptRow], workdir: Workdir, *, template: bool = False
) -> Setup:
    """The setup with a cap on sampled answers: `optimize.max_new_tokens`, or else where those of `start` end."""
    if setup.recipe.optimize.max_new_tokens:
        return setup
    environment = None if template else setup.load_environment()
    cap = setup.run_sharded(_trial(setup, start, rows, template=template).cap, workdir, environment=environment)
    workdir.reporter.say(f"  Training samples up to {cap:,} tokens, within which most of the policy's answers end.")
    return replace(setup, settled=setup.sampling.model_copy(update={"max_new_tokens": cap}))


def settle_serving(setup: Setup, original: str, rows: Sequence[PromptRow], workdir: Workdir) -> Setup:
    """The setup with every key of `policy.serving` given, by the recipe or else by the model called `original`."""
    serving = setup.run_sharded(_trial(setup, original, rows).serving, workdir, environment=setup.load_environment())
    decoding = f"at a temperature of {serving.temperature:g}" if serving.temperature else "greedily"
    workdir.reporter.say(f"  {original} is served {decoding}, and so tested, up to {serving.max_new_tokens:,} tokens.")
    return replace(setup, settled=setup.sampling.model_copy(update={"serving": serving}))


@dataclass(frozen=True)
class _Trial:
    """A policy and some prompts as plain data, so that worker processes can measure its answers."""

    source: ModelSource
    sampling: Sampling
    rows: Sequence[PromptRow]
    seed: int
    template: bool

    def cap(self, hardware: Hardware, reporter: Reporter, environment: Environment | None) -> int:
        policy = Policy.load(self.source, self.sampling, hardware, template=self.template)
        return training_cap(policy, self._prompts(policy, environment), self.seed)

    def serving(self, hardware: Hardware, reporter: Reporter, environment: Environment | None) -> Serving:
        policy = Policy.load(self.source, self.sampling, hardware)
        if (self.sampling.serving.max_new_tokens or 0) >= policy.context:
            raise InputError(
                f"The policy reads {policy.context:,} tokens. Lower `policy.serving.max_new_tokens` below that."
            )
        limit = policy.serving_limit or serving_limit(policy, self._prompts(policy, environment), self.seed)
        return Serving(**asdict(policy.token_choice), max_new_tokens=limit)

    def _prompts(self, policy: Policy, environment: Environment | None) -> list[Tokens]:
        """The prompts that fit. With an environment, each is a conversation up to the policy's longest turn in it."""
        rooms = policy.room_after([row.prompt for row in self.rows])
        rows = [row for row, room in zip(self.rows, rooms, strict=True) if room > 0]
        if environment is None:
            return policy.encode([row.prompt for row in rows])
        episodes = play(policy, rows, self.seed, environment=environment)
        return [max(episode.turns, key=lambda turn: len(turn.log_probs)).exchange.prompt for episode in episodes]


def _trial(setup: Setup, policy: str, rows: Sequence[PromptRow], *, template: bool = False) -> _Trial:
    """The seed is the same in every round, and so is the result for the same policy and prompts."""
    seed = derive_seed(setup.recipe.seed, "lengths")
    return _Trial(setup.catalog.resolve(policy), setup.sampling, rows[:TRIAL_PROMPTS], seed, template)


def fit_prompts(setup: Setup, policy: str, split: Split, others: Sequence[str] = ()) -> Split:
    """The split with its pool as the policy reads it, which is then also what every judge is shown.

    A prompt that leaves it, or one of the `others`, no room for an answer is left out. Raises InputError if many do.
    """
    sampling = setup.sampling
    source = setup.catalog.resolve(policy)
    tokenizer = load_tokenizer(source)
    encoder = encoder_for(tokenizer, sampling)
    context = context_length(load_config(source.name, source.folder), tokenizer)
    if sampling.max_new_tokens >= context:
        raise InputError(f"The policy reads {context:,} tokens. Lower `optimize.max_new_tokens` below that.")

    prompts = [row.prompt for row in split.prompts if row.in_pool]
    shortened = [encoder.shortened(prompt, sampling.max_prompt_tokens) for prompt in prompts]
    lengths = _lengths(encoder, shortened)
    fits = [length + sampling.max_new_tokens <= context for length in lengths]
    for other in map(setup.catalog.resolve, others):
        own = encoder_for(load_tokenizer(other), stored_sampling(other))
        own_context = context_length(load_config(other.name, other.folder), own.tokenizer)
        room = own_context - sampling.max_new_tokens
        fits = [does_fit and length <= room for does_fit, length in zip(fits, _lengths(own, shortened), strict=True)]
        context = min(context, own_context)
    what = f"prompts, with an answer of {sampling.max_new_tokens:,} tokens,"
    report_left_out(fits.count(False), len(prompts), what, context, SHORTER_PROMPTS, say)

    changes: dict[Prompt, Prompt | None] = {}
    taken = {row.prompt for row in split.prompts}
    for whole, seen, does_fit in zip(prompts, shortened, fits, strict=True):
        if not does_fit:
            changes[whole] = None
        elif seen != whole:
            changes[whole] = None if seen in taken else seen  # or one prompt could be on two sides
            taken.add(seen)
    _report_cuts(sampling.max_prompt_tokens, list(changes.values()), lengths, too_long=fits.count(False))
    return split.as_seen(changes)


def _lengths(encoder: Encoder, prompts: Sequence[Prompt]) -> list[int]:
    lengths: list[int] = []
    for start in range(0, len(prompts), PROMPTS_AT_ONCE):
        lengths += map(len, encoder.prompts(prompts[start : start + PROMPTS_AT_ONCE]))
    return lengths


def _report_cuts(limit: int | None, changed: Sequence[Prompt | None], lengths: Sequence[int], too_long: int) -> None:
    if limit is None:
        return
    cut = len(changed) - changed.count(None)
    duplicates = changed.count(None) - too_long
    over_limit = sum(length > limit for length in lengths)
    if cut:
        say(
            f"  `policy.max_prompt_tokens` takes old turns from {cut:,} prompt(s), for the policy and its judges alike."
        )
    if duplicates:
        say(f"  {duplicates:,} prompt(s) are left out, since without their old turns they equal another.")
    if over_limit:
        say(
            f"  {over_limit:,} prompt(s) stay longer than {limit:,} tokens: a system message or last turn is never cut."
        )
