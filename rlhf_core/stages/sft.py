"""Supervised fine-tuning, which makes a recipe's original policy from its base model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Prompt
from rlhf_core.data.splits import Side, Split
from rlhf_core.errors import InputError
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.sft import FineTuning
from rlhf_core.stages.setup import Setup, Workdir


@dataclass(frozen=True)
class Demonstrations:
    """Answers to learn, by the side of their prompts."""

    train: list[AnsweredPrompt]
    heldout: list[AnsweredPrompt]
    left_out: int  # on validation and test prompts


@dataclass(frozen=True)
class FineTuned:
    folder: Path
    steps: int


def sort_demonstrations(answers: Sequence[AnsweredPrompt], split: Split) -> Demonstrations:
    """Divide the answers by side. Raises InputError if none can be trained on."""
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
    training = FineTuning(source, recipe.sampling, recipe.sft, given.train, given.heldout, seed, workdir.folder)
    steps = setup.run(training, workdir)
    return FineTuned(Checkpoints(workdir.folder).policy_folder(steps), steps)


def _side(split: Split, prompt: Prompt) -> Side:
    """The side of the longest start of the prompt that the split knows: a winning answer may add turns to it."""
    starts = (prompt[:end] for end in range(len(prompt), 0, -1))
    return next(split[start].side for start in starts if start in split)
