"""`eval-reward`, `score` and `generate`: trying a model, with nothing stored."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number
from rich.console import Console

from rlhf_core.console import ConsoleReporter, say
from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.data import AS_FOUND, ReadingOptions
from rlhf_pipeline.flows.cli.display import excerpt, line, percent, table
from rlhf_pipeline.flows.cli.options import JsonOption, LabelOption, Output, ScorerArgument, WorkspaceOption

if TYPE_CHECKING:
    from rlhf_core.data.rows import Reading
    from rlhf_core.judges.base import Scorer

PER_CALL = 128


def eval_reward(
    model: ScorerArgument,
    /,
    *,
    data: Annotated[str, Parameter(help="A preference file, or a reference to stored preferences.")],
    how: ReadingOptions = AS_FOUND,
    label: LabelOption = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Measure a reward model or a judge against preferences."""
    from rlhf_core.data.families import family_of_each
    from rlhf_core.data.preferences import read_preferences
    from rlhf_core.data.records import PromptRow
    from rlhf_core.evaluation.reward_report import report_on, score_comparisons
    from rlhf_core.evaluation.rewardbench import BenchScore, score_benchmark
    from rlhf_pipeline.artifacts.references import is_reference
    from rlhf_pipeline.artifacts.registry import Registry
    from rlhf_pipeline.tasks.preferences import load_comparisons

    registry = Registry(Workspace.at(workspace))
    comparisons = (
        load_comparisons(registry, data) if is_reference(data) else _records(read_preferences(how.source(data)))
    )
    families = family_of_each([PromptRow(comparison.prompt) for comparison in comparisons])
    scored = score_comparisons(_scorer(model, label, workspace, raw=True), comparisons, ConsoleReporter())
    report = report_on(comparisons, scored, families)
    if report is None:
        raise InputError(f"No pair in {data} has a winner, so there is nothing to measure.")
    bench = score_benchmark(comparisons, scored) or BenchScore(report.subsets, {}, report.accuracy.value, [])

    def show(console: Console) -> None:
        line(console, str(report))
        for title, scores in (("Subset", bench.subsets), ("RewardBench section", bench.sections)):
            if scores:
                console.print(table([title, "Score"], [(name, percent(value)) for name, value in scores.items()]))
        if bench.sections:
            line(console, f"RewardBench score: {bench.score:.1%}")
        if bench.missing:
            line(console, f"{len(bench.missing)} RewardBench subsets are missing, so this is not the published score.")

    values: dict[str, Any] = {name.partition("/")[2]: value for name, value in report.metrics().items()}
    return Output(values | {"pairs": report.accuracy.count, **asdict(bench)}, show)


def score(
    model: ScorerArgument,
    response: Annotated[list[str] | None, Parameter(help="The answers to score.")] = None,
    *,
    prompt: Annotated[str, Parameter(help="What they answer.")] = "",
    file: Annotated[Path | None, Parameter(help="Rows with `prompt` and `response`, instead.")] = None,
    label: LabelOption = None,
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
    scorer, reporter, scores = _scorer(model, label, workspace, raw=False), ConsoleReporter(), []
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
    seed: Annotated[int, Parameter(help="The same seed gives the same answers. Default: 0.")] = 0,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Sample answers from a policy, the way it was sampled in training."""
    if (file is None) == (not prompt):
        raise InputError("Give the prompts to answer, or `--file`.")
    from rlhf_core.data.prompts import read_prompts
    from rlhf_core.data.records import as_json, prompt_text
    from rlhf_core.data.settings import PromptSettings
    from rlhf_core.models.hardware import Hardware
    from rlhf_core.models.policy import Policy
    from rlhf_core.models.settings import Sampling
    from rlhf_core.models.source import read_notes
    from rlhf_pipeline.artifacts.models import resolve_model
    from rlhf_pipeline.artifacts.registry import Registry

    given = [row.prompt for row in _records(read_prompts(PromptSettings(source=str(file))))] if file else prompt
    prompts = [each for each in given or () for _ in range(samples)]
    source = resolve_model(Registry(Workspace.at(workspace)), model)
    chosen: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature}
    sampling = Sampling(**read_notes(source.folder, "policy") | {k: v for k, v in chosen.items() if v is not None})
    policy, reporter, answers = Policy.load(source, sampling, Hardware()), ConsoleReporter(), []
    for start in range(0, len(prompts), PER_CALL):
        reporter.progress("Answering", start, len(prompts))
        answers += policy.answer(prompts[start : start + PER_CALL], seed, first=start)
    reporter.close()
    pairs = list(zip(prompts, answers, strict=True))
    results = [{"prompt": as_json(p), "response": a.text, "finished": a.finished} for p, a in pairs]
    cells = [(prompt_text(p), a.text.strip()) for p, a in pairs]
    return Output({"answers": results}, lambda console: console.print(table(["Prompt", "Response"], cells)))


def _records(reading: "Reading[Any]") -> list[Any]:
    for remark in reading.remarks():
        say(f"{reading.source}: {remark}")
    return reading.records


def _scorer(model: str, label: str | None, workspace: Path | None, *, raw: bool) -> "Scorer":
    from rlhf_core.judges.function import load_function
    from rlhf_core.judges.settings import FUNCTION, ModelJudge

    if FUNCTION.fullmatch(model):
        return load_function(model)
    from rlhf_core.models.hardware import Hardware
    from rlhf_pipeline.artifacts.registry import Registry
    from rlhf_pipeline.tasks.judges import load_scorer

    settings = ModelJudge(model=model, label=label)
    return load_scorer(Registry(Workspace.at(workspace)), settings, Hardware(), raw=raw)
