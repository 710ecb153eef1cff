"""The entry point of `rlhf`: it parses the arguments, runs one command, and prints its result or its error."""

import ctypes
import gc
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from io import TextIOWrapper

from cyclopts import App, CycloptsError, Parameter

from rlhf_core.errors import InputError, RlhfError, WaitingForLabels
from rlhf_core.runtime.console import plain_console, say
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli import data, erase, evidence, inspect, label, loop, models, operate, production
from rlhf_pipeline.flows.cli.options import Output

# At Python's default of 700, looking for garbage takes about a fifth of the time to import the libraries.
ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000
EXIT_INTERRUPTED = 130
STDOUT = 1  # file descriptors
STDERR = 2


def build_app() -> App:
    """Return the parser, with every command in its group. A command's docstring is its `--help` text."""
    app = App(
        "rlhf",
        "Run the whole RLHF loop, and learn whether it worked.",
        version=lambda: version("rlhf-pipeline"),
        default_parameter=Parameter(negative=(), show_default=False),
    )
    groups: dict[str, Sequence[Callable[..., Output]]] = {
        "The loop": (operate.init, loop.plan, loop.run, loop.sweep),
        "Its stages": (loop.sft, loop.revise, loop.collect, loop.train_reward, loop.optimize),
        "Serve": (operate.up, label.label, production.serve, production.live),
        "Models": (evidence.eval_reward, evidence.compare, models.score, models.generate),
        "What is stored": (inspect.status, inspect.lineage, inspect.export, operate.gc),
        "The champion": (operate.approve, operate.reject, operate.promote),
    }
    for group, commands in groups.items():
        for order, command in enumerate(commands):
            app.command(command, group=group, sort_key=order)
    data_commands = App("data", "Check, import and export preferences, and erase a user.", group="Data")
    data_commands.command(data.check)
    data_commands.command(data.import_file, name="import")
    data_commands.command(data.export)
    data_commands.command(erase.erase)
    app.command(data_commands)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return the exit code.

    Under a launcher such as torchrun, the first process does that, and the others are its workers.
    """
    if arguments is None:
        arguments = sys.argv[1:]
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and {"LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys()
    if not is_launched:
        return _run_command(arguments)

    from rlhf_core.distributed.workers.job import Job

    job = Job.join()
    if job.rank > 0:
        job.follow()
        return 0
    with job.leading():
        return _run_command(arguments)


def _run_command(arguments: Sequence[str]) -> int:
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    try:
        output = _execute(arguments)
    except RlhfError as error:
        output = Output.json_only({}, error)
    except KeyboardInterrupt:
        say("\nInterrupted. The same command continues from the last checkpoint.")
        return EXIT_INTERRUPTED
    if output is None:
        return 0
    _print_output(output, as_json="--json" in arguments)
    return output.error.exit_code if output.error else 0


def _execute(arguments: Sequence[str]) -> Output | None:
    """Parse the arguments and call their command. `--help` and `--version` print for themselves, and return None."""
    try:
        command, bound, _ = build_app().parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise InputError(f"{error} See `rlhf --help`.") from None
    is_help_or_version = not command.__module__.startswith("rlhf_pipeline")
    if is_help_or_version:
        return command(*bound.args, **bound.kwargs)

    from rlhf_core.distributed.settings import remote_code

    trusted = bound.kwargs.get("trust_remote_code", False)
    workspace = Workspace.at(bound.kwargs.get("workspace"))
    with _stdout_to_stderr(), remote_code(trusted=trusted), workspace.naming_a_full_disk():
        return command(*bound.args, **bound.kwargs)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the result, so that no judge, or program that it starts, can spoil the JSON."""
    saved_stdout = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__:
            sys.__stdout__.flush()
        ctypes.CDLL(None).fflush(None)  # what C code has printed
        os.dup2(saved_stdout, STDOUT)
        os.close(saved_stdout)


def _print_output(output: Output, as_json: bool) -> None:
    """Print a command's result on standard output, and its error, if it has one, on standard error."""
    if as_json:
        result = dict(output.data)
        if output.error:
            result["error"] = str(output.error)
        print(json.dumps(result, indent=2))
    else:
        output.show(plain_console(stderr=False))

    if isinstance(output.error, WaitingForLabels):
        say(f"{output.error} Serve the page with `rlhf label` on this workspace, and then run this command again.")
    elif output.error:
        say(f"Error: {output.error}")
