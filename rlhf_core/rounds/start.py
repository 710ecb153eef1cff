"""A first look at how the round's starting policy answers, and the settings that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from rlhf_core.data.records import Prompt, followed_by
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.data.transcripts import Answer, as_transcript
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.episodes.types import Environment
from rlhf_core.evaluation.rewards.probes import ProbedAnswer
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.runtime.hashing import generator
from rlhf_core.runtime.reporter import Reporter

SAMPLED_ANSWERS = 128


@dataclass(frozen=True)
class TypicalAnswers:
    """The answers on which a reward is given mean 0 and deviation 1."""

    prompts: Sequence[Prompt]
    answers: Sequence[str]


@dataclass(frozen=True)
class StartSample:
    """The starting policy's answers to some training prompts. Rewards are normalised and probed on them."""

    prompts: list[SplitPrompt]
    answers: list[Answer]
    unfinished: float  # the share that hit the length cap
    format: str  # `chat` or `plain`

    @property
    def typical(self) -> TypicalAnswers:
        return TypicalAnswers([one.row.prompt for one in self.to_probe], [one.response for one in self.to_probe])

    @property
    def to_probe(self) -> list[ProbedAnswer]:
        """Each last reply, with all that came before it as the prompt."""
        return [
            ProbedAnswer(replace(row, prompt=followed_by(row.prompt, episode.lead_up)), episode.text, row.family)
            for row, episode in zip(self.prompts, map(as_transcript, self.answers), strict=True)
        ]


def sampled_prompts(setup: Setup, split: Split) -> list[SplitPrompt]:
    """The training prompts that the round's `StartSample` answers."""
    pool = split.pool("train")
    order = generator(setup.seed("probe")).permutation(len(pool))
    return [pool[order[index % len(pool)]] for index in range(SAMPLED_ANSWERS)]


def sample_initial_answers(setup: Setup, start: str, rows: list[SplitPrompt], workdir: Workdir) -> StartSample:
    """Have the policy called `start` answer these prompts."""
    source = setup.catalog.resolve(start)
    work = partial(_sample, source, setup.sampling, rows, setup.seed("probe"))
    return setup.run_sharded(work, workdir, environment=setup.load_environment())


def _sample(
    source: ModelSource,
    sampling: Sampling,
    rows: list[SplitPrompt],
    seed: int,
    hardware: Hardware,
    reporter: Reporter,
    environment: Environment | None,
) -> StartSample:
    policy = Policy.load(source, sampling, hardware)
    episodes = play(policy, rows, seed, environment=environment)
    unfinished = fmean(not episode.reply.finished for episode in episodes)
    sample = StartSample(
        prompts=rows,
        answers=[episode.said for episode in episodes],
        unfinished=unfinished,
        format=policy.encoder.format,
    )
    reporter.metrics({"policy/unfinished": unfinished})
    reporter.say(f"  {unfinished:.0%} of {len(episodes)} answers hit the length cap.")
    return sample


def training_settings(recipe: Recipe, sample: StartSample) -> OptimizeSettings:
    """The recipe's `optimize`, with the penalty for unfinished answers settled by how the starting policy answers."""
    return recipe.optimize.for_start(sample.unfinished, answers_end=answers_end(recipe.sampling, sample))


def answers_end(sampling: Sampling, sample: StartSample) -> bool:
    """Whether answers have a natural end. A plain continuation has none, unless `policy.stop_after` gives it one."""
    return sample.format == "chat" or bool(sampling.stop_after)
