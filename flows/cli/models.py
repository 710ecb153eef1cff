"""`score` and `generate`: trying a model, with nothing stored."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number

from rlhf_core.console import ConsoleReporter, say
from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.display import excerpt, table
from rlhf_pipeline.flows.cli.options import (
    JsonOption,
    LabelOption,
    Output,
    ScorerArgument,
    TrustOption,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from rlhf_core.data.rows import Reading
    from rlhf_core.judges.base import Scorer

PER_CALL = 128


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
    rows = (
        _records(read_answers(PromptSettings(source=str(file))))
        if file
        else [AnsweredPrompt(prompt, response=text) for text in response or ()]
    )
    scorer, reporter, scores = _scorer(model, label, workspace), ConsoleReporter(), []
    for start in range(0, len(rows), PER_CALL):
        reporter.progress("Scoring", start, len(rows))
        scores += score_each(scorer, part := rows[start : start + PER_CALL], [row.response for row in part])
    reporter.close()
    scored = list(zip(rows, scores, strict=True))
    cells = [(f"{value:.3f}", excerpt(prompt_text(row.prompt)), excerpt(row.response)) for row, value in scored]
    results = [{"prompt": as_json(row.prompt), "response": row.response, "score": value} for row, value in scored]
    return Output({"scores": results}, lambda console: console.print(table(["Score", "Prompt", "Response"], cells)))


def generate(
    model: Annotated[str, Parameter(help="A reference, a folder or a Hub id.")],
    prompt: Annotated[list[str] | None, Parameter(help="The prompts to answer.")] = None,
    *,
    file: Annotated[Path | None, Parameter(help="A file of prompts, instead.")] = None,
    samples: Annotated[int, Parameter(help="Answers to each prompt. Default: 1.", validator=Number(gt=0))] = 1,
    max_new_tokens: Annotated[int | None, Parameter(help="Default: as trained.", validator=Number(gt=0))] = None,
    temperature: Annotated[float | None, Parameter(help="Default: as trained.", validator=Number(gt=0))] = None,
    best_of: Annotated[int, Parameter(help="Keep the best of this many, by `--reward`.", validator=Number(gt=0))] = 1,
    reward: Annotated[str | None, Parameter(help="A scorer. Default: the policy's own reward model.")] = None,
    label: LabelOption = None,
    seed: Annotated[int, Parameter(help="The same seed gives the same answers. Default: 0.")] = 0,
    trust_remote_code: TrustOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Sample answers from a policy, the way it was sampled in training."""
    if (file is None) == (not prompt):
        raise InputError("Give the prompts to answer, or `--file`.")
    from rlhf_core.data.prompts import read_prompts
    from rlhf_core.data.records import PromptRow, as_json, prompt_text
    from rlhf_core.data.settings import PromptSettings
    from rlhf_core.distributed.hardware import Hardware
    from rlhf_core.generation.policy import Policy
    from rlhf_core.judges.base import score_each
    from rlhf_core.models.settings import Sampling
    from rlhf_core.models.source import read_notes
    from rlhf_pipeline.artifacts.models import resolve_model
    from rlhf_pipeline.artifacts.registry import Registry

    given = _records(read_prompts(PromptSettings(source=str(file)))) if file else map(PromptRow, prompt or ())
    rows = [row for row in given for _ in range(samples * best_of)]
    source = resolve_model(Registry(Workspace.at(workspace)), model)
    scorer = _scorer(reward or _own_reward(model, workspace), label, workspace) if reward or best_of > 1 else None
    chosen: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature}
    sampling = Sampling(**read_notes(source.folder, "policy") | {k: v for k, v in chosen.items() if v is not None})
    policy, reporter = Policy.load(source, sampling, Hardware()), ConsoleReporter()
    reporter.say(f"Device: {policy.hardware}.")
    results: list[dict[str, Any]] = []
    for start in range(0, len(rows), PER_CALL):
        reporter.progress("Answering", start, len(rows))
        part = rows[start : start + PER_CALL]
        answers = policy.answer([row.prompt for row in part], seed, first=start)
        scores = score_each(scorer, part, [answer.text for answer in answers]) if scorer else [None] * len(part)
        for row, answer, value in zip(part, answers, scores, strict=True):
            results.append(
                {"prompt": as_json(row.prompt), "response": answer.text, "finished": answer.finished, "score": value}
            )
    reporter.close()
    best = [
        max(results[start : start + best_of], key=lambda own: own["score"]) for start in range(0, len(rows), best_of)
    ]
    columns = ["Prompt", "Response", *["Score"] * bool(scorer)]
    cells = [
        (prompt_text(row.prompt), own["response"].strip(), f"{own['score'] or 0:.3f}")[: len(columns)]
        for row, own in zip(rows[::best_of], best, strict=True)
    ]
    return Output({"answers": best}, lambda console: console.print(table(columns, cells)))


def _own_reward(policy: str, workspace: Path | None) -> str:
    from rlhf_pipeline.artifacts.references import is_reference
    from rlhf_pipeline.artifacts.registry import Registry

    inputs = Registry(Workspace.at(workspace)).get(policy).origin.inputs if is_reference(policy) else {}
    if not is_reference(inputs.get("reward", "")):
        raise InputError(f"{policy} was not trained here against a reward model. Name a scorer with `--reward`.")
    return inputs["reward"]


def _records(reading: "Reading[Any]") -> list[Any]:
    for remark in reading.remarks():
        say(f"{reading.source}: {remark}")
    return reading.records


def _scorer(model: str, label: str | None, workspace: Path | None) -> "Scorer":
    from rlhf_core.judges.function import load_function
    from rlhf_pipeline.flows.recipes import find_judge

    settings = find_judge(model, label)
    if settings.kind == "function":
        return load_function(settings.function)
    if settings.kind == "llm":
        raise InputError("An `llm` judge compares answers and gives no scores. Use `kind: critique`.")
    from rlhf_core.distributed.hardware import Hardware
    from rlhf_core.distributed.settings import HardwareSettings
    from rlhf_pipeline.artifacts.registry import Registry
    from rlhf_pipeline.tasks.judges import load_scorer

    hardware = Hardware()
    if not hardware.gpu:  # so that a score does not depend on the processor, and is that of plain transformers
        hardware = Hardware(HardwareSettings(precision="fp32"))
    return load_scorer(Registry(Workspace.at(workspace)), settings, hardware)
