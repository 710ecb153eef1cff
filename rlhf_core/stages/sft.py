"""Supervised fine-tuning, which makes a recipe's original policy from its base model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Prompt
from rlhf_core.data.splits.sides import Side, Split
from rlhf_core.environments.environment import with_tools_offered
from rlhf_core.errors import InputError
from rlhf_core.policy.algorithms.sft import FineTuning
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.rounds.setup import Setup, Workdir


@dataclass(frozen=True)
class Demonstrations:
    """Answers to learn, divided as the split divides their prompts."""

    train: list[AnsweredPrompt]
    heldout: list[AnsweredPrompt]  # only for measuring the loss
    left_out: int  # how many are unused, such as those on validation and test prompts


@dataclass(frozen=True)
class FineTuned:
    folder: Path  # the fine-tuned model
    steps: int


def sort_demonstrations(answers: Sequence[AnsweredPrompt], split: Split) -> Demonstrations:
    """Divide the answers into training and held-out ones. Raises InputError if none can be trained on."""
    train = [answer for answer in answers if _side(split, answer.prompt) == "train"]
    heldout = [answer for answer in answers if _side(split, answer.prompt) == "heldout"]
    if not train:
        raise InputError(f"None of the {len(answers):,} demonstration(s) has a training prompt. Add some.")
    return Demonstrations(train, heldout, len(answers) - len(train) - len(heldout))


def fine_tune(setup: Setup, base: str, given: Demonstrations, workdir: Workdir) -> FineTuned:
    """Train the model called `base` to write the training answers."""
    recipe = setup.recipe
    assert recipe.sft is not None
    workdir.reporter.say(
        f"  {len(given.train):,} answers to train on and {len(given.heldout):,} held out; "
        f"{given.left_out:,} are left out, since gold uses their prompts."
    )
    source = setup.catalog.resolve(base)
    seed = setup.seed("sft")
    training = FineTuning(
        base=source,
        sampling=recipe.sampling,
        settings=recipe.sft,
        demonstrations=with_tools_offered(given.train, recipe.environment),
        heldout=with_tools_offered(given.heldout, recipe.environment),
        seed=seed,
        folder=workdir.folder,
        stored_type=recipe.storage.dtype,
    )
    steps = setup.run(training, workdir)
    return FineTuned(Checkpoints(workdir.folder).policy_folder(steps), steps)


def _side(split: Split, prompt: Prompt) -> Side:
    """Which part of the split a prompt is in, such as "train".

    A demonstration that was made from a winning answer may have added turns to its prompt, so this looks up the longest
    prefix that the split knows.
    """
    prefixes = (prompt[:end] for end in range(len(prompt), 0, -1))
    return next(split[prefix].side for prefix in prefixes if prefix in split)
