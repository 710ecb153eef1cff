"""Results for people to read."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf_core.advice import Diagnosis
from rlhf_core.console import in_words, printable
from rlhf_pipeline.artifacts.workspace import Workspace

TIMES_ASSUME = (
    "Times are from a short probe on this machine, for answers that reach the cap and a test that takes one look. "
    "They leave out functions, language-model judges and people."
)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Cells are `Text`, so that nothing in them is read as markup."""
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        shown.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        shown.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    return shown


def line(console: Console, text: str = "") -> None:
    console.print(printable(text), soft_wrap=True)


def percent(rate: float | None) -> str | None:
    return None if rate is None else f"{rate:.1%}"


def excerpt(text: str, limit: int = 300) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[:limit]}…"


def win_rate(entry: dict[str, Any]) -> str | None:
    if entry["win_rate"] is None:
        return None
    low, high = entry["win_rate_interval"]
    return f"{entry['win_rate']:.1%} ({low:.0%} to {high:.0%})"


def show_plan(console: Console, found: dict[str, Any]) -> None:
    sides = ", ".join(f"{side} {count:,}" for side, count in found["prompts"].items())
    given = f"{found['comparisons']:,} comparisons. " if found["comparisons"] else ""
    line(console, f"{given}Prompts: {sides}.")
    rows = [
        (stage, f"{sum(roles.values()) / 1e9:.1f}", ", ".join(f"{k} {size / 1e9:.1f}" for k, size in roles.items()))
        for stage, roles in found["memory"].items()
    ]
    console.print(table(["Stage", "GB", "Of which"], rows))
    line(console, f"Device: {found['device']}.")
    if seconds := found["seconds"]:
        times = [*seconds.items(), ("a round", sum(seconds.values()))]
        console.print(table(["Stage", "Time"], [(stage, in_words(taken)) for stage, taken in times]))
        line(console, TIMES_ASSUME)
    for purpose, own in found["judge_calls"].items():
        line(console, f"The {purpose} judge, in a round: up to {own['count']:,} {own['unit']}.")
    for text in (*found["notes"], found["verdict"]):
        line(console, text)


def show_sweep(console: Console, found: dict[str, Any]) -> None:
    from rlhf_pipeline.flows.sweep import describe, spread_table

    rows = [
        (describe(e["settings"]), e["policy"], win_rate(e), e["kl"] and f"{e['kl']:z.1f}", e["outcome"])
        for e in found["runs"]
    ]
    console.print(table(["Settings", "Policy", "Wins over original", "KL", "Outcome"], rows))
    if len(found["groups"]) < len(rows):
        spread = spread_table(found["groups"])
        console.print(table(spread.columns, spread.rows))
    if found["plot"]:
        line(console, f"Gold against KL and time: {found['plot']}")
    line(console, "Nothing was promoted. Put the settings that you like in the recipe, and run its next round.")


def _has_champion(summary: dict[str, Any]) -> bool:
    return summary["champion"] not in [entry["original"] for entry in summary["rounds"]]


def show_rounds(console: Console, summary: dict[str, Any]) -> None:
    rows = [
        (
            e["round"],
            percent(e["reward_accuracy"]),
            e["policy"],
            win_rate(e),
            e["kl"] and f"{e['kl']:z.1f}",
            e["outcome"],
        )
        for e in summary["rounds"]
    ]
    console.print(table(["Round", "Reward accuracy", "Policy", "Wins over original", "KL", "Outcome"], rows))
    for entry in summary["rounds"]:
        if weaknesses := entry["reward_weaknesses"]:
            listed = ", ".join(f"{name} ({share:.0%})" for name, share in weaknesses.items())
            line(console, f"Round {entry['round']}'s reward usually scores an answer higher for: {listed}.")
        if entry["reason"]:
            line(console, f"Round {entry['round']}: {entry['reason']}")
        if entry["diagnosis"]:
            line(console, f"Round {entry['round']}: {Diagnosis(**entry['diagnosis'])}")
        if entry["alarms"]:
            line(console, f"Round {entry['round']} raised alarms: {', '.join(entry['alarms'])}. See its policy report.")
    if gold := next((entry["gold"] for entry in reversed(summary["rounds"]) if entry["gold"]), None):
        line(console, f"Gold: {gold}")
    for own in summary["promotions"]:
        line(console, f"{own['time'][:10]}: {own['by']} promoted {own['policy']} by hand. {own['reason'] or ''}")
    line(console, f"Champion: {summary['champion']}{'' if _has_champion(summary) else ' (the original policy)'}")


def show_samples(console: Console, policy: str, samples: Sequence[dict[str, Any]]) -> None:
    rows = [[excerpt(sample[column]) for column in ("prompt", "original", "candidate")] for sample in samples]
    console.print(table(["Test prompt", "Before", f"After ({policy})"], rows))


def show_next_steps(console: Console, summary: dict[str, Any], again: Sequence[str], workspace: Workspace) -> None:
    where = [] if workspace == Workspace.at() else ["--workspace", str(workspace.root)]
    name, rounds = summary["name"], summary["rounds"]
    policy = f"{name}/policy@champion" if _has_champion(summary) else rounds[-1]["policy"]
    steps = {
        "Try it": shlex.join(["rlhf", "generate", policy, "Your prompt", *where]),
        "Take it away": shlex.join(["rlhf", "export", policy, f"{name}-policy", *where]),
        "Another round": shlex.join(["rlhf", "run", *again, "--more", "1", *where]),
        "Compare runs": shlex.join(["rlhf", "up", again[0], *where]),
    }
    steps |= {f"{kind.capitalize()} report": path for kind, path in rounds[-1]["reports"].items()}
    if workspace.plot(name).exists():
        steps["Proxy and gold"] = str(workspace.plot(name))
    for label, step in steps.items():
        line(console, f"{label + ':':<16}{step}")
