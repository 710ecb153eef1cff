"""A first look at how the round's starting policy answers, and the checks that it makes possible."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean

from rlhf_core.console import say
from rlhf_core.data.splits import Split, SplitPrompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.evaluation.probes import Sample
from rlhf_core.generation.policy import Policy
from rlhf_core.hashing import generator
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import ModelSource
from rlhf_core.policy.settings import MOST_UNFINISHED, OptimizeSettings
from rlhf_core.recipe import Recipe
from rlhf_core.reporter import Reporter
from rlhf_core.stages.allowance import TRIAL_ANSWERS, share_calls
from rlhf_core.stages.reward import TypicalAnswers
from rlhf_core.stages.setup import RoundPolicies, Setup, Workdir
from rlhf_core.stages.texts import ptx_corpus, retention_text, suite_prompts

SAMPLED_ANSWERS = 128


@dataclass(frozen=True)
class StartSample:
    """The starting policy's answers to some training prompts. Rewards are normalised and probed on them."""

    prompts: list[SplitPrompt]
    answers: list[str]
    unfinished: float  # the share that hit the length cap
    format: str  # `chat` or `plain`

    @property
    def typical(self) -> TypicalAnswers:
        return TypicalAnswers([row.prompt for row in self.prompts], self.answers)

    @property
    def to_probe(self) -> list[Sample]:
        return [Sample(row, text, row.family) for row, text in zip(self.prompts, self.answers, strict=True)]


def require_policy(setup: Setup, source: ModelSource) -> None:
    """Open the model, to refuse one that cannot be trained as a policy."""
    gets_a_template = setup.recipe.sft is not None
    policy = Policy.load(source, setup.recipe.sampling, setup.hardware, template=gets_a_template, defer=True)
    policy.decoder.trunk.require_shardable()


def sampled_prompts(setup: Setup, split: Split) -> list[SplitPrompt]:
    """The training prompts that the round's `StartSample` answers."""
    pool = split.pool("train")
    order = generator(setup.seed("probe")).permutation(len(pool))
    return [pool[order[index % len(pool)]] for index in range(SAMPLED_ANSWERS)]


def sample_initial_answers(setup: Setup, start: str, rows: list[SplitPrompt], workdir: Workdir) -> StartSample:
    """Have the policy called `start` answer these prompts."""
    source = setup.catalog.resolve(start)
    work = partial(_sample, source, setup.sampling, rows, setup.seed("probe"))
    return setup.run_sharded(work, workdir)


def _sample(
    source: ModelSource,
    sampling: Sampling,
    rows: list[SplitPrompt],
    seed: int,
    hardware: Hardware,
    reporter: Reporter,
) -> StartSample:
    policy = Policy.load(source, sampling, hardware)
    prompts = [row.prompt for row in rows]
    answers = policy.answer(prompts, seed)
    unfinished = fmean(not answer.finished for answer in answers)
    sample = StartSample(
        prompts=rows, answers=[answer.text for answer in answers], unfinished=unfinished, format=policy.encoder.format
    )
    reporter.metrics({"policy/unfinished": unfinished})
    reporter.say(f"  {unfinished:.0%} of {len(answers)} answers hit the length cap.")
    return sample


def training_settings(recipe: Recipe, sample: StartSample) -> OptimizeSettings:
    """The recipe's `optimize`, with the penalty for unfinished answers settled by how the starting policy answers."""
    return recipe.optimize.for_start(sample.unfinished, answers_end=_answers_end(recipe.sampling, sample))


def check_length_cap(setup: Setup, sample: StartSample) -> None:
    """If most answers hit the cap, refuse a penalty for that, or say that the default one is off."""
    recipe = setup.recipe
    settings = recipe.optimize
    allowed = MOST_UNFINISHED if settings.max_unfinished is None else settings.max_unfinished
    if sample.unfinished <= allowed or not settings.needs_reward:
        return
    cap = setup.sampling.max_new_tokens
    problem = f"{sample.unfinished:.0%} of the starting policy's answers hit the cap of {cap} tokens"
    if training_settings(recipe, sample).penalty_for_unfinished(sample.format):
        raise InputError(
            f"{problem}, and unfinished answers are penalised, so training would only teach terseness. Raise or "
            "remove `optimize.max_new_tokens`, or set `optimize.unfinished_penalty` to 0."
        )
    if settings.unfinished_penalty is None and _answers_end(recipe.sampling, sample):
        say(
            f"  {problem}, so training sees only openings, and the penalty for unfinished answers is off. The test "
            "still judges whole answers. Without `optimize.max_new_tokens`, training sees those too."
        )


def try_judges_and_texts(setup: Setup, policies: RoundPolicies, split: Split, sample: StartSample) -> None:
    """Use once what the round needs later, so that a fault in it shows before time is spent."""
    recipe = setup.recipe
    answers = sample.answers[:TRIAL_ANSWERS]
    share_calls(setup, policies, split)
    retention_text(recipe)
    for name, suite in recipe.gold.suites.items():
        rows = suite_prompts(recipe, name, split)[:TRIAL_ANSWERS]
        score_each(setup.load_scorer(suite.judge), rows, answers[: len(rows)])
    ptx_corpus(recipe, split)

    bonus = recipe.reward.bonus.judge if recipe.reward.bonus else None
    named = [recipe.reward.judge, bonus, recipe.gold_judge]
    judges = [setup.identify(settings) for settings in named if settings and not settings.is_trained_in_round]
    distinct = {judge.identity: judge for judge in judges}
    for judge in distinct.values():
        loaded = setup.load_judge(judge)
        if isinstance(loaded, Scorer):  # a comparer's verdicts cost money or time, so it is only loaded
            score_each(loaded, sample.prompts[:TRIAL_ANSWERS], answers)


def _answers_end(sampling: Sampling, sample: StartSample) -> bool:
    """Whether answers have a natural end. A plain continuation has none, unless `policy.stop_after` gives it one."""
    return sample.format == "chat" or bool(sampling.stop_after)
