"""The commands `serve` and `live`, which put a policy in front of users and say how it does there."""

import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter
from cyclopts.validators import Number
from rich.console import Console

from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.data import DEFAULT_READING, ReadingOptions
from rlhf_pipeline.flows.cli.display import percent, print_line, print_table
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption
from rlhf_pipeline.flows.servers.listening import address_of, is_loopback, listen, secret_in

if TYPE_CHECKING:
    from rlhf_core.recipe import Recipe

KEY_VARIABLE = "RLHF_SERVE_KEY"
USUAL_SHARE = 0.1
NameOrRecipe = Annotated[str, Parameter(help="A recipe's name, or its file.")]
SHARE = Number(gt=0, lt=1)


def serve(
    name: NameOrRecipe,
    /,
    *,
    candidate: Annotated[str | None, Parameter(help="A policy to try, such as `demo/policy:3`.")] = None,
    share: Annotated[
        float | None, Parameter(help="The candidate's share of the sessions. Default: 0.1.", validator=SHARE)
    ] = None,
    host: Annotated[str, Parameter(help=f"Default: 127.0.0.1. Any but loopback needs ${KEY_VARIABLE}.")] = "127.0.0.1",
    port: Annotated[int, Parameter(help="Default: 8000. 0 takes a free one.")] = 8000,
    server: Annotated[Literal["transformers", "vllm", "sglang"], Parameter(help="What generates.")] = "transformers",
    server_options: Annotated[str, Parameter(help="Added to its command, in quotes.", allow_leading_hyphen=True)] = "",
    redact: Annotated[
        bool, Parameter(help="Give personal details stand-ins in the traces, as by default.", negative="--no-redact")
    ] = True,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Serve the champion through OpenAI's API, follow it through promotions, and log replies and feedback."""
    key = secret_in(KEY_VARIABLE)
    if key is None and not is_loopback(host):
        raise InputError(f"Other machines can reach {host}. Set {KEY_VARIABLE} to the key that clients must give.")
    if share is not None and candidate is None:
        raise InputError("`--share` is the candidate's. Name one with `--candidate`.")
    try:
        options = shlex.split(server_options)
    except ValueError as error:
        raise InputError(f"`--server-options` cannot be read ({error}).") from None
    name, recipe = _name_and_recipe(name)
    with listen(host, port) as listener:
        from rlhf_pipeline.flows.front.backends import ServerChoice
        from rlhf_pipeline.flows.front.running import FrontSettings, run_front

        settings = FrontSettings(candidate, share or USUAL_SHARE, ServerChoice(server, options), redact, key)
        run_front(
            Workspace.at(workspace), name, recipe, settings, listener, address_of(host, listener.getsockname()[1])
        )
    return Output.json_only({})


def _name_and_recipe(given: str) -> "tuple[str, Recipe | None]":
    """The recipe's files of data need not exist yet."""
    from rlhf_core.recipe import load_recipe
    from rlhf_core.settings import require_name

    if Path(given).is_file() or given.endswith((".yaml", ".yml")):
        recipe = load_recipe(Path(given))
        return recipe.name, recipe
    try:
        return require_name(given), None
    except ValueError as error:
        raise InputError(str(error)) from None


def live(
    name: NameOrRecipe,
    /,
    *,
    source: Annotated[
        str | None, Parameter(help="Another server's log: a file, a folder or `mlflow:EXPERIMENT`.")
    ] = None,
    champion: Annotated[str | None, Parameter(help="What that log calls the version to beat.")] = None,
    share: Annotated[
        float | None, Parameter(help="The share that it was to give a candidate.", validator=SHARE)
    ] = None,
    days: Annotated[
        float | None, Parameter(help="Only this many past days. Default: all.", validator=Number(gt=0))
    ] = None,
    reading_options: ReadingOptions = DEFAULT_READING,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Show each version's ratings, lengths and errors in production, and test a candidate against the champion."""
    name, _ = _name_and_recipe(name)
    log = reading_options.source(source or f"mlflow:{name}")

    from rlhf_pipeline.flows.live import measure_live, refresh_review_form

    store = Workspace.at(workspace)
    since = time.time() - days * 86_400 if days else 0
    found = measure_live(store, name, log, champion=champion, share=share, since=since)
    if champion and champion not in [figures.version for figures in found.versions]:
        raise InputError(
            f"{log.source} has no version '{champion}': only {', '.join(one.version for one in found.versions)}."
        )
    refresh_review_form(store, name)

    def show(console: Console) -> None:
        rows = []
        for one in found.versions:
            length = None if one.characters is None else f"{one.characters:,.0f}"
            rows.append((one.version, one.sessions, one.replies, one.errors, one.ratings, percent(one.good), length))
        print_table(console, ["Version", "Sessions", "Replies", "Errors", "Ratings", "Good", "Characters"], rows)
        for line in [*found.notes, *map(str, found.tests)]:
            print_line(console, line)
        if len(rows) > 1 and not found.tests:
            print_line(
                console, "No two versions shared the traffic, so nothing is tested: the users may have changed too."
            )

    return Output({"name": name, **asdict(found)}, show)
