"""The results of `plan`, `run`, `sweep` and `status`, printed for a person.

Each function takes the object that its command prints under `--json`. docs/commands.md lists the keys.
"""

import shlex
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from rlhf_core.evaluation.advice import Diagnosis
from rlhf_core.recipe.overrides import with_secrets_set_aside
from rlhf_core.runtime.console import in_words
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.display import excerpt, percent, percent_with_interval, print_line, print_table


def show_plan(console: Console, plan: dict[str, Any]) -> None:
    """Print a recipe's amounts of data, each stage's memory and time, its judges' work, and whether it fits."""
    prompt_counts = ", ".join(f"{side} {count:,}" for side, count in plan["prompts"].items())
    data_sizes = f"Prompts: {prompt_counts}."
    if plan["comparisons"]:
        data_sizes = f"{plan['comparisons']:,} comparisons. {data_sizes}"
    print_line(console, data_sizes)

    memory_rows = []
    for stage, bytes_by_role in plan["memory"].items():
        total = sum(bytes_by_role.values())
        breakdown = ", ".join(f"{role} {size / 1e9:.1f}" for role, size in bytes_by_role.items())
        disk = plan["disk"].get(stage, {})
        sizes = [total, plan["host_memory"][stage], disk.get("stored", 0), disk.get("temporary", 0)]
        memory_rows.append((stage, *(f"{size / 1e9:,.1f}" for size in sizes), breakdown))
    columns = ["Stage", "Device GB", "Host GB", "Stores GB", "Scratch GB", "On the device"]
    print_table(console, columns, memory_rows)
    print_line(console, f"A round needs up to {plan['disk_peak'] / 1e9:,.1f} GB of disk, besides Hub downloads.")
    print_line(console, f"Device: {plan['device']}.")

    seconds_by_stage = plan["seconds"]
    if seconds_by_stage:
        time_rows = [(stage, in_words(seconds)) for stage, seconds in seconds_by_stage.items()]
        time_rows.append(("a round", in_words(sum(seconds_by_stage.values()))))
        print_table(console, ["Stage", "Time"], time_rows)

    for purpose, calls in plan["judge_calls"].items():
        work = f"up to {calls['count']:,} {calls['unit']}"
        if calls["tokens_read"]:
            written = calls["tokens_written"]
            work += f", which read about {round(calls['tokens_read'], -3) or calls['tokens_read']:,} tokens and write "
            work += f"up to {written:,}" if written else "any number, unless you set its `max_tokens`"
        print_line(console, f"The {purpose} judge, in a round: {work}.")
    for note in plan["notes"]:
        print_line(console, note)
    print_line(console, plan["verdict"])


def show_sweep(console: Console, sweep: dict[str, Any]) -> None:
    """Print the test result of each combination of settings and, if several seeds were tried, their spread."""
    from rlhf_pipeline.flows.sweep import describe, spread_table

    rows = [(describe(run["settings"]), *_test_cells(run)) for run in sweep["runs"]]
    print_table(console, ["Settings", "Policy", "Wins over original", "KL", "Outcome"], rows)
    has_several_seeds = len(sweep["groups"]) < len(sweep["runs"])
    if has_several_seeds:
        spread = spread_table(sweep["groups"])
        print_table(console, spread.columns, spread.rows)
    if sweep["plot"]:
        print_line(console, f"Gold against KL and time: {sweep['plot']}")
    print_line(console, "Nothing was promoted. Put the settings that you like in the recipe, and run its next round.")


def show_rounds(console: Console, summary: dict[str, Any]) -> None:
    """Print a table of a recipe's rounds, the remarks on each, and who the champion is."""
    rounds = summary["rounds"]
    rows = [(entry["round"], percent(entry["reward_accuracy"]), *_test_cells(entry)) for entry in rounds]
    print_table(console, ["Round", "Reward accuracy", "Policy", "Wins over original", "KL", "Outcome"], rows)
    for entry in rounds:
        _show_remarks(console, entry)

    gold_judges = [entry["gold"] for entry in rounds if entry["gold"]]
    if gold_judges:
        print_line(console, f"Gold: {gold_judges[-1]}")
    for promotion in summary["promotions"]:
        date = promotion["time"][:10]
        reason = promotion["reason"] or ""
        print_line(console, f"{date}: {promotion['by']} promoted {promotion['policy']} by hand. {reason}")
    if _champion_is_original(summary):
        print_line(console, f"Champion: {summary['champion']} (the original policy)")
    else:
        print_line(console, f"Champion: {summary['champion']}")


def show_answers(console: Console, policy: str, test: dict[str, Any]) -> None:
    """Print whole answers from a test's stored result: a few that nobody picked, and then the worst."""
    evidence = test.get("evidence", {})
    shown = [("Not picked", row["prompt"], row["original"], row["candidate"]) for row in test["samples"]]
    for loss in [loss for loss in evidence.get("regressions", []) if loss["where"] == "the test"][:1]:
        shown.append(("Its worst loss to the champion", loss["prompt"], loss["before"]["text"], loss["after"]["text"]))
    for exhibit in evidence.get("most_repetitive", [])[:1]:
        shown.append(("Its most repetitive answer", exhibit["prompt"], exhibit["before"], exhibit["response"]))
    for title, prompt, before, after in shown:
        print_line(console, f"\n{title}. Test prompt: {excerpt(prompt)}")
        print_table(console, ["Before", f"After ({policy})"], [(before.strip(), after.strip())])


def show_next_steps(
    console: Console, summary: dict[str, Any], recipe: str, overrides: Sequence[str], workspace: Workspace
) -> None:
    """Print the commands that a user may want after `rlhf run`, and the paths of the last round's reports."""
    name = summary["name"]
    last_round = summary["rounds"][-1]
    awaits_approval = last_round["outcome"] == "awaiting_approval"
    policy = last_round["policy"] if awaits_approval or _champion_is_original(summary) else f"{name}/policy@champion"
    workspace_flags = [] if workspace == Workspace.at() else ["--workspace", str(workspace.root)]
    advised = last_round["diagnosis"]["overrides"] if last_round["diagnosis"] else []
    override_flags = _set_flags([*overrides, *advised])

    steps = {
        "Try it": shlex.join(["rlhf", "generate", policy, "Your prompt", *workspace_flags]),
        "Take it away": shlex.join(["rlhf", "export", policy, f"{name}-policy", *workspace_flags]),
        "Another round": shlex.join(["rlhf", "run", recipe, *override_flags, "--more", "1", *workspace_flags]),
        "Compare runs": shlex.join(["rlhf", "up", recipe, *_set_flags(overrides), *workspace_flags]),
    }
    if awaits_approval:
        steps["Approve it"] = shlex.join(
            ["rlhf", "approve", policy, "--by", "NAME", "--reason", "WHY", *workspace_flags]
        )
    for kind, path in last_round["reports"].items():
        steps[f"{kind.capitalize()} report"] = path
    if workspace.plot(name).exists():
        steps["Proxy and gold"] = str(workspace.plot(name))
    for label, step in steps.items():
        print_line(console, f"{label + ':':<16}{step}")


def _set_flags(overrides: Sequence[str]) -> list[str]:
    return [word for override in dict.fromkeys(with_secrets_set_aside(overrides)) for word in ("--set", override)]


def _test_cells(entry: dict[str, Any]) -> list[str | None]:
    """Return the policy, win rate, KL and outcome of a round or a sweep's run, as table cells."""
    win_rate = percent_with_interval(entry["win_rate"], entry["win_rate_interval"])
    kl = None if entry["kl"] is None else f"{entry['kl']:z.1f}"
    return [entry["policy"], win_rate, kl, entry["outcome"]]


def _show_remarks(console: Console, entry: dict[str, Any]) -> None:
    """Print one round's reward weaknesses, the reason for its outcome, its diagnosis and its alarms."""
    title = f"Round {entry['round']}"
    if entry["reward_weaknesses"]:
        weaknesses = ", ".join(f"{name} ({share:.0%})" for name, share in entry["reward_weaknesses"].items())
        print_line(console, f"{title}'s reward usually scores an answer higher for: {weaknesses}.")
    if entry["reason"]:
        print_line(console, f"{title}: {entry['reason']}")
    if entry["diagnosis"]:
        print_line(console, f"{title}: {Diagnosis(**entry['diagnosis'])}")
    for kind in ("suite", "benchmark"):
        for name, scores in entry[f"{kind}s"].items():
            by_role = ", ".join(f"{role} {score:z.2f}" for role, score in scores.items())
            print_line(console, f"{title}, the {kind} {name}: {by_role}.")
    if entry["review"]:
        verb = "approved" if entry["review"]["approved"] else "rejected"
        print_line(console, f"{title}: {entry['review']['by']} {verb} it. {entry['review']['reason']}")
    if entry["alarms"]:
        print_line(console, f"{title} raised alarms: {', '.join(entry['alarms'])}. See its policy report.")


def _champion_is_original(summary: dict[str, Any]) -> bool:
    return any(entry["original"] == summary["champion"] for entry in summary["rounds"])
