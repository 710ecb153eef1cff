"""Parsing, output and exit codes."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from io import TextIOWrapper

from cyclopts import App, CycloptsError, Parameter

from rlhf_core.console import plain_console, say
from rlhf_core.errors import InputError, RlhfError, WaitingForLabels
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli import data, evidence, inspect, label, loop, models, operate
from rlhf_pipeline.flows.cli.options import Output

INTERRUPTED = 130


def build_app() -> App:
    app = App(
        "rlhf",
        "Run the whole RLHF loop, and learn whether it worked.",
        version=lambda: version("rlhf-pipeline"),
        default_parameter=Parameter(negative=(), show_default=False),
    )
    groups: dict[str, Sequence[Callable[..., Output]]] = {
        "The loop": (operate.init, loop.plan, loop.run, loop.sweep),
        "Its stages": (loop.sft, loop.revise, loop.collect, loop.train_reward, loop.optimize),
        "Serve": (operate.up, label.label),
        "Models": (evidence.eval_reward, evidence.compare, models.score, models.generate),
        "What is stored": (inspect.status, inspect.lineage, inspect.export, operate.promote, operate.gc),
    }
    for group, commands in groups.items():
        for order, command in enumerate(commands):
            app.command(command, group=group, sort_key=order)
    files = App("data", "Check, import and export preference files.", group="Data")
    files.command(data.check)
    files.command(data.import_file, name="import")
    files.command(data.export)
    app.command(files)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    as_json = "--json" in arguments
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    try:
        output = _execute(arguments)
    except RlhfError as error:
        output = Output({}, lambda console: None, error)
    except KeyboardInterrupt:
        say("\nInterrupted. The same command continues from the last checkpoint.")
        return INTERRUPTED
    if output is None:
        return 0
    if as_json:
        print(json.dumps(output.data | ({"error": str(output.error)} if output.error else {}), indent=2))
    else:
        output.show(plain_console(stderr=False))
    if isinstance(output.error, WaitingForLabels):
        say(f"{output.error} Serve the page with `rlhf label` on this workspace, and then run this command again.")
    elif output.error:
        say(f"Error: {output.error}")
    return output.error.exit_code if output.error else 0


def _execute(arguments: Sequence[str]) -> Output | None:
    try:
        command, bound, _ = build_app().parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise InputError(f"{error} See `rlhf --help`.") from None
    if not command.__module__.startswith("rlhf_pipeline"):
        return command(*bound.args, **bound.kwargs)  # --help or --version
    from rlhf_core.models.source import remote_code

    trust, place = bound.kwargs.get("trust_remote_code", False), Workspace.at(bound.kwargs.get("workspace"))
    # A judge that prints must not spoil the output.
    with redirect_stdout(sys.stderr), remote_code(trusted=trust), place.naming_a_full_disk():
        return command(*bound.args, **bound.kwargs)
