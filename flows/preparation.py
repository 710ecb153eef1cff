"""Opening a round, and storing what its stages build on: the split of the prompts, and the original policy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rlhf_core.checks.sides import describe_split, require_prompts_for_training
from rlhf_core.errors import InputError, WaitingForLabels
from rlhf_core.labelling.records import votes_would_be_lost
from rlhf_core.recipe import Recipe
from rlhf_core.recipe.ignored_keys import ignored_key_notes
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.ledger.rounds import WAITING, Ledger
from rlhf_pipeline.artifacts.migrations import FORMAT_TAG, format_at_opening, settings_of_round
from rlhf_pipeline.artifacts.runs.display import show_state
from rlhf_pipeline.artifacts.runs.opening import Runs
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.bases import have_one_base, settled_original
from rlhf_pipeline.artifacts.versions.data import load_split
from rlhf_pipeline.flows.standing import show_standing
from rlhf_pipeline.tasks.checks import check_fit, check_rendering, try_hosted_judges
from rlhf_pipeline.tasks.gather import votes_to_imitate
from rlhf_pipeline.tasks.imports import import_demonstrations
from rlhf_pipeline.tasks.revise import revise_answers
from rlhf_pipeline.tasks.sft import fine_tune
from rlhf_pipeline.tasks.split import split_prompts
from rlhf_pipeline.tasks.start import store_base
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.prefect_ui import link_both_ways, try_in_prefect


@contextmanager
def open_round(recipe: Recipe, workspace: Workspace) -> Iterator[RoundContext]:
    """The first round that is not finished, with its MLflow run open. The caller holds the recipe's lock."""
    experiment = recipe.experiment or recipe.name
    ledger = Ledger(workspace, recipe.name)
    runs = Runs(workspace, recipe.name, experiment)
    number = len(ledger.finished()) + 1
    key = digest("round", number)
    earlier = runs.find(key)
    ledger_format = format_at_opening(ledger, number, earlier)
    settings = settings_of_round(recipe, ledger, number, ledger_format)
    tags = {"rlhf.round": str(number), FORMAT_TAG: str(ledger_format)}
    resolved = settings.applied_to(recipe)
    params = resolved.model_dump(mode="json") | {"round": number}
    # MLflow lets no parameter change, so a round that goes on with other settings gets a new run.
    outdated = earlier if earlier and earlier.changed_params(params) else None
    with runs.open(key, f"{recipe.name} round {number}", tags, replacing=outdated) as run:
        run.params(params)
        if any(entry.round == number for entry in ledger.rounds()):
            ledger.record(number, run_id=run.id)
        say(f"\nRound {number}")
        if resolved != recipe:
            say("It began under an earlier release, and keeps that release's defaults. The next round gets today's.")
        for note in ignored_key_notes(recipe):
            say(f"Warning: {note}")
        link_both_ways(workspace, run, f"Round {number}")
        context = RoundContext(workspace, recipe.name, experiment, number, run.id, settings, recipe=resolved)
        try:
            yield context
        except WaitingForLabels as wait:
            ledger.record(number, outcome=WAITING, reason=str(wait))
            raise
        if len(ledger.finished()) < number:
            _leave_open(context)


def _leave_open(context: RoundContext) -> None:
    """Show a round of which a command has done one stage."""
    if any(entry.outcome == WAITING for entry in context.ledger.rounds()):
        context.note_going_on()
    state = WAITING if context.under_test() else "open"
    show_state(context.workspace, context.run.id, state, "Some of its stages are done. `rlhf run` does the rest.")
    try_in_prefect(lambda: show_standing(context.workspace, context.name))


def announce_hardware(context: RoundContext) -> None:
    device = str(context.setup.hardware)
    say(f"Device: {device}.")
    if context.run_id:
        context.run.tags({"rlhf.device": device})


@dataclass(frozen=True)
class StoredInputs:
    """The references that a round has before any training."""

    prompts: str
    base: str  # `policy.model`
    fine_tunes: bool  # only the first round on a base model does
    demonstrations: list[str]


def store_inputs(context: RoundContext, imported: list[str], others: Sequence[str] = ()) -> StoredInputs:
    """Store the demonstrations, the split and the base model. `others` are preferences whose prompts need a side."""
    announce_hardware(context)
    base = store_base(context)
    fine_tunes = context.recipe.sft is not None and not settled_original(context.registry, context.ledger, base)
    demonstrations = import_demonstrations(context) if fine_tunes else []
    prompts = split_prompts(context, imported, [*context.collected_votes(), *others, *demonstrations])
    if (under_test := context.under_test()) and under_test.prompts:
        prompts = under_test.prompts
    describe_split(context.recipe, load_split(context.registry, prompts), prompts)
    check_rendering(context, prompts, base)
    return StoredInputs(prompts, base, fine_tunes, demonstrations)


def check_training(context: RoundContext, inputs: StoredInputs) -> RoundContext:
    """Refuse a round that could not train. Returns it with the savings that it needs to fit this machine."""
    if context.recipe.people_who_test is None and (votes := context.votes_on_test()):
        raise InputError(
            f"People have given {votes:,} vote(s) on this round's final test, and the recipe no longer asks them. Undo "
            "that change until the round is finished, or press 'Allow a new test' in the lead's view of `rlhf label`."
        )
    require_prompts_for_training(context.recipe, load_split(context.registry, inputs.prompts))
    try_hosted_judges(context)
    return check_fit(context, inputs.prompts, inputs.base)


def prepare(context: RoundContext, inputs: StoredInputs, imported: list[str]) -> RoundRefs:
    """Fine-tune if the recipe asks for that, and settle which policy plays which part."""
    recipe = context.recipe
    original = _original_policy(context, inputs, imported)
    if not recipe.approval and any(entry.approval for entry in context.ledger.rounds()[-1:]):
        say("Warning: `approval` was on, and is now off.")
    context.ledger.record(
        context.round,
        original=original,
        prompts=inputs.prompts,
        run_id=context.run_id,
        settings=context.settings and context.settings.model_dump(mode="json"),
        approval=recipe.approval,
    )
    champion = context.ledger.champion() or original
    is_challenger = not have_one_base(context.registry, champion, original)
    if is_challenger:
        say(f"The champion, {champion}, has another base model. This round trains a challenger from {original}.")
    best_of_base = original if is_challenger else champion
    return RoundRefs(
        original=original,
        champion=champion,
        start=best_of_base if recipe.optimize.start == "champion" else original,
        revised=inputs.base if inputs.fine_tunes else best_of_base,
        is_challenger=is_challenger,
        prompts=inputs.prompts,
    )


def _original_policy(context: RoundContext, inputs: StoredInputs, imported: list[str]) -> str:
    """The original policy of the first round on this base model: that model, or its fine-tuned form."""
    recipe = context.recipe
    if (under_test := context.under_test()) and under_test.original:
        if not have_one_base(context.registry, under_test.original, inputs.base):
            raise votes_would_be_lost(context.votes_on_test())
        return under_test.original
    if recipe.sft and inputs.fine_tunes:
        sources = list(inputs.demonstrations)
        if recipe.sft.chosen:
            sources += votes_to_imitate(context, imported)
        if recipe.revise:
            sources.append(revise_answers(context, inputs.prompts, inputs.base).demonstrations)
        return fine_tune(context, inputs.base, inputs.prompts, sources)
    original = settled_original(context.registry, context.ledger, inputs.base)
    if recipe.sft:
        say(f"`sft` belongs to a first round. The original stays {original}; to fine-tune again, use a new `name`.")
    return original or inputs.base
