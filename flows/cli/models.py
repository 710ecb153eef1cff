"""The commands `score` and `generate`, which try a model and store nothing."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number
from rich.console import Console

from rlhf_core.errors import InputError
from rlhf_core.runtime.console import ConsoleReporter, say
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.display import excerpt, print_table
from rlhf_pipeline.flows.cli.options import (
    JsonOption,
    LabelOption,
    Output,
    ScorerArgument,
    TrustOption,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from rlhf_core.data.records import PromptRow
    from rlhf_core.data.rows import Reading
    from rlhf_core.generation.policy import Policy
    from rlhf_core.judges.base import Score, Scorer
    from rlhf_core.models.storage.source import ModelSource

ROWS_PER_CALL = 128  # how many rows go to a model between two updates of the progress bar


@dataclass(frozen=True)
class _GeneratedAnswer:
    row: "PromptRow"
    response: str
    finished: bool  # False if the token limit cut it short
    score: float | None  # None without a scorer, or where it abstains


def score(
    model: ScorerArgument,
    response: Annotated[list[str] | None, Parameter(help="The answers to score.")] = None,
    *,
    prompt: Annotated[str, Parameter(help="What they answer.")] = "",
    file: Annotated[Path | None, Parameter(help="Rows with `prompt` and `response`, instead.")] = None,
    label: LabelOption = None,
    trust_remote_code: TrustOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Score answers. A reward model trained here gives normalised rewards."""
    from rlhf_core.data.prompts import AnsweredPrompt, read_answers
    from rlhf_core.data.records import as_json, prompt_text
    from rlhf_core.data.settings import PromptSettings
    from rlhf_core.judges.base import score_each

    if (file is None) == (not response):
        raise InputError("Give the answers to score (with `--prompt`), or `--file`.")
    if file:
        rows = _report_reading(read_answers(PromptSettings(source=str(file))))
    else:
        rows = [AnsweredPrompt(prompt, response=text) for text in response or ()]

    scorer = _scorer(model, label, workspace)
    reporter = ConsoleReporter()
    scores: list[Score] = []
    for start in range(0, len(rows), ROWS_PER_CALL):
        reporter.progress("Scoring", start, len(rows))
        batch = rows[start : start + ROWS_PER_CALL]
        scores += score_each(scorer, batch, [row.response for row in batch])
    reporter.close()

    results = []
    table_rows = []
    for row, value in zip(rows, scores, strict=True):
        results.append({"prompt": as_json(row.prompt), "response": row.response, "score": value})
        table_rows.append((_shown(value), excerpt(prompt_text(row.prompt)), excerpt(row.response)))
    columns = ["Score", "Prompt", "Response"]
    return Output({"scores": results}, lambda console: print_table(console, columns, table_rows))


def generate(
    model: Annotated[str, Parameter(help="A reference, a folder or a Hub id.")],
    prompt: Annotated[list[str] | None, Parameter(help="The prompts to answer.")] = None,
    *,
    file: Annotated[Path | None, Parameter(help="A file of prompts, instead.")] = None,
    samples: Annotated[int, Parameter(help="Answers to each prompt. Default: 1.", validator=Number(gt=0))] = 1,
    max_new_tokens: Annotated[int | None, Parameter(help="Default: as served.", validator=Number(gt=0))] = None,
    temperature: Annotated[
        float | None,
        Parameter(help="0 is greedy. Default: as served, or 1 for several answers.", validator=Number(gte=0)),
    ] = None,
    best_of: Annotated[int, Parameter(help="Keep the best of this many, by `--reward`.", validator=Number(gt=0))] = 1,
    reward: Annotated[str | None, Parameter(help="A scorer. Default: the policy's own reward model.")] = None,
    label: LabelOption = None,
    seed: Annotated[int, Parameter(help="The same seed gives the same answers. Default: 0.")] = 0,
    trust_remote_code: TrustOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Have a policy answer, as it is served and was tested."""
    if (file is None) == (not prompt):
        raise InputError("Give the prompts to answer, or `--file`.")

    from rlhf_core.data.prompts import read_prompts
    from rlhf_core.data.records import PromptRow, as_json
    from rlhf_core.data.settings import PromptSettings
    from rlhf_pipeline.artifacts.versions.models import resolve_model
    from rlhf_pipeline.artifacts.versions.registry import Registry

    if file:
        prompt_rows = _report_reading(read_prompts(PromptSettings(source=str(file))))
    else:
        prompt_rows = [PromptRow(text) for text in prompt or ()]
    repeated_rows = [row for row in prompt_rows for _ in range(samples * best_of)]

    source = resolve_model(Registry(Workspace.at(workspace)), model)
    scorer = None
    if reward or best_of > 1:
        scorer = _scorer(reward or _training_reward(model, workspace), label, workspace)
    policy = _load_policy(source, max_new_tokens, temperature)
    if samples * best_of > 1 and temperature is None and policy.token_choice.is_greedy:
        say("It is served greedily, which gives one answer. These are sampled at a temperature of 1.")
        policy = _load_policy(source, max_new_tokens, temperature=1.0)
    answers = _best_of_each_group(_sample_answers(policy, repeated_rows, scorer, seed), best_of)

    results = [
        {
            "prompt": as_json(answer.row.prompt),
            "response": answer.response,
            "finished": answer.finished,
            "score": answer.score,
        }
        for answer in answers
    ]
    return Output({"answers": results}, lambda console: _show_answers(console, answers, scored=scorer is not None))


def _load_policy(source: "ModelSource", max_new_tokens: int | None, temperature: float | None) -> "Policy":
    """Load a policy to answer as its `generation_config.json` says, except for what is given here."""
    from rlhf_core.distributed.hardware import Hardware
    from rlhf_core.generation.policy import Policy, stored_sampling
    from rlhf_core.models.settings import Serving

    serving = Serving(max_new_tokens=max_new_tokens, temperature=temperature)
    return Policy.load(source, stored_sampling(source).model_copy(update={"serving": serving}), Hardware())


def _sample_answers(
    policy: "Policy", rows: "list[PromptRow]", scorer: "Scorer | None", seed: int
) -> list[_GeneratedAnswer]:
    """Write one answer to each row's prompt, and score it if there is a scorer."""
    from rlhf_core.episodes.play import play
    from rlhf_core.judges.base import score_each

    reporter = ConsoleReporter()
    reporter.say(f"Device: {policy.hardware}.")
    generated = []
    for start in range(0, len(rows), ROWS_PER_CALL):
        reporter.progress("Answering", start, len(rows))
        batch = rows[start : start + ROWS_PER_CALL]
        episodes = play(policy, [row.prompt for row in batch], seed, "served", first=start)
        answers = [episode.reply for episode in episodes]
        scores: list[float | None] = [None] * len(batch)
        if scorer is not None:
            scores = list(score_each(scorer, batch, [answer.text for answer in answers]))
        for row, answer, value in zip(batch, answers, scores, strict=True):
            generated.append(_GeneratedAnswer(row, answer.text, answer.finished, value))
    reporter.close()
    return generated


def _best_of_each_group(answers: list[_GeneratedAnswer], group_size: int) -> list[_GeneratedAnswer]:
    """Keep the answer with the highest score out of every `group_size` consecutive answers."""
    best = []
    for start in range(0, len(answers), group_size):
        group = answers[start : start + group_size]
        best.append(max(group, key=lambda answer: -math.inf if answer.score is None else answer.score))
    return best


def _shown(score: float | None) -> str | None:
    return None if score is None else f"{score:.3f}"


def _show_answers(console: Console, answers: list[_GeneratedAnswer], scored: bool) -> None:
    from rlhf_core.data.records import prompt_text

    columns = ["Prompt", "Response", "Score"] if scored else ["Prompt", "Response"]
    rows = []
    for answer in answers:
        cells: list[str | None] = [prompt_text(answer.row.prompt), answer.response.strip()]
        if scored:
            cells.append(_shown(answer.score))
        rows.append(cells)
    print_table(console, columns, rows)


def _training_reward(policy: str, workspace: Path | None) -> str:
    """Return the reference of the reward model that a stored policy was trained against."""
    from rlhf_pipeline.artifacts.store.references import is_reference
    from rlhf_pipeline.artifacts.versions.registry import Registry

    if is_reference(policy):
        version = Registry(Workspace.at(workspace)).get(policy)
        reward = version.origin.inputs.get("reward", "")
        if is_reference(reward):
            return reward
    raise InputError(f"{policy} was not trained here against a reward model. Name a scorer with `--reward`.")


def _report_reading(reading: "Reading[Any]") -> list[Any]:
    """Print the reader's remarks on a file, such as the rows that it left out, and return the file's records."""
    for remark in reading.remarks():
        say(f"{reading.source}: {remark}")
    return reading.records


def _scorer(model: str, label: str | None, workspace: Path | None) -> "Scorer":
    """Load the scorer that a command-line argument names: a model, a function or a file of judge settings."""
    from rlhf_pipeline.flows.recipes import find_judge

    settings = find_judge(model, label)
    if settings.calls_to_compare(2):
        raise InputError(f"An `{settings.kind}` judge compares answers and gives no scores. Use `kind: critique`.")

    # These are slow to import, so a bad judge is reported first.
    from rlhf_core.distributed.hardware import Hardware
    from rlhf_core.distributed.settings import HardwareSettings
    from rlhf_core.judges.kind import JudgeContext
    from rlhf_core.judges.registry import load_scorer
    from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
    from rlhf_pipeline.artifacts.versions.registry import Registry

    hardware = Hardware()
    if not hardware.gpu:
        # In fp32 a score does not depend on the processor, and equals the one that plain transformers gives.
        hardware = Hardware(HardwareSettings(precision="fp32"))
    registry = Registry(Workspace.at(workspace))
    return load_scorer(settings, JudgeContext(WorkspaceCatalog(registry), hardware, registry.workspace.judge_calls))
