"""Getting a rival's answers: from a hosted model, from one that runs here, or from a file."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.records import Message, Prompt, PromptRow, as_messages
from rlhf_core.data.splits.sides import Split
from rlhf_core.data.system_prompts import with_other_system, without_system
from rlhf_core.data.transcripts import Answer
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rival_settings import AnyRival, HostedRival, LocalRival, StoredRival
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.kinds import TRIAL_PROMPT, load_asker
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.rounds.contenders import as_its_files_say
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import digest

LEAST_ANSWERED = 0.5  # of the prompts. With fewer, the rest say too little of the rival
_ANSWERS = TypeAdapter(dict[int, Answer])


def rival_identity(rival: AnyRival, catalog: ModelCatalog) -> str:
    """All that decides a rival's answers."""
    if isinstance(rival, StoredRival):
        return reading_identity(rival.source)
    if isinstance(rival, HostedRival):
        return f"{rival.model} at {rival.base_url} ({digest(rival.request_fields, rival.system)[:8]})"
    return f"{catalog.resolve(rival.model).identity} ({digest(rival.system)[:8]})"


def saved_answers(path: Path, answer: Callable[[], Mapping[int, Answer]]) -> dict[int, Answer]:
    """The answers in this file, which `answer` writes the first time. So after a wait, votes meet the same answers."""
    if not path.exists():
        content = _ANSWERS.dump_json(dict(answer()))
        with atomic_path(path) as draft:
            draft.write_bytes(content)
    return _ANSWERS.validate_json(path.read_bytes())


def rival_answers(
    setup: Setup, name: str, rival: AnyRival, rows: Sequence[PromptRow], split: Split, workdir: Workdir
) -> dict[int, Answer]:
    """A rival's answers to these rows of the split's pool, by their index. Raises InputError if it lacks many."""
    prompts = [row.prompt for row in rows]

    def answer() -> Mapping[int, Answer]:
        answers: Mapping[int, Answer]
        if isinstance(rival, StoredRival):
            answers = look_up_answers(rival, list(map(split.whole, prompts)))
        elif isinstance(rival, HostedRival):
            answers = _ask(setup, rival, prompts, workdir)
        else:
            contender = as_its_files_say(setup, rival.model, rival.system)
            work = partial(contender.answer, rows, setup.seed(f"rival {name}"))
            answers = setup.run_sharded(work, workdir, environment=setup.load_environment(for_gold=True))
        _require_most(name, rival, len(answers), len(prompts))
        return answers

    answers = saved_answers(workdir.folder / f"rival-{digest(name)[:8]}-1.json", answer)
    if len(answers) < len(prompts):
        workdir.reporter.say(
            f"  {name} has no answer to {len(prompts) - len(answers):,} prompt(s), which are left out."
        )
    return answers


def look_up_answers(rival: StoredRival, prompts: Sequence[Prompt]) -> dict[int, str]:
    """The file's answer to each of these prompts that it has. Of several, the last counts.

    A prompt is found under another system prompt, or none, unless the file has it under several.
    """
    reading = read_demonstrations(rival.source)
    for remark in reading.remarks():
        say(f"  {reading.source}: {remark}")
    by_question: dict[tuple[Message, ...], dict[tuple[Message, ...], str]] = {}
    for stored in reading.records:
        by_question.setdefault(_turns(without_system(stored.prompt)), {})[_turns(stored.prompt)] = stored.response
    answers = {}
    for row, prompt in enumerate(prompts):
        versions = by_question.get(_turns(without_system(prompt)), {})
        if _turns(prompt) in versions:
            answers[row] = versions[_turns(prompt)]
        elif len(versions) == 1:
            (answers[row],) = versions.values()
    return answers


def _turns(prompt: Prompt) -> tuple[Message, ...]:
    """The prompt in a form that ignores how its file spaces words and ends lines."""
    return tuple(Message(message.role, " ".join(message.content.split())) for message in as_messages(prompt))


def try_rival(setup: Setup, name: str, rival: AnyRival, split: Split) -> None:
    """Raise InputError now for a rival that could not answer the round's test."""
    test_prompts = split.pool("test")
    if isinstance(rival, StoredRival):
        answers = look_up_answers(rival, [split.whole(row.prompt) for row in test_prompts])
        _require_most(name, rival, len(answers), len(test_prompts))
    elif isinstance(rival, LocalRival):
        as_its_files_say(setup, rival.model, rival.system).load(setup.hardware).encode([test_prompts[0].prompt])
    else:
        calls = 1 + min(len(test_prompts), setup.recipe.gold.prompts)
        if rival.max_calls is not None and rival.max_calls < calls:
            raise InputError(f"The rival {name} takes {calls:,} calls, and its `max_calls` is {rival.max_calls:,}.")
        asker = _asker(setup, rival)
        asker.ask([asker.call(TRIAL_PROMPT, sample=setup.round)])


def _asker(setup: Setup, rival: HostedRival) -> Asker:
    return load_asker(rival, setup.judge_context(rival_identity(rival, setup.catalog)))


def _ask(setup: Setup, rival: HostedRival, prompts: Sequence[Prompt], workdir: Workdir) -> dict[int, str]:
    """A hosted model's answers, without those that were empty or refused."""
    asker = _asker(setup, rival)
    calls = [asker.call(one if rival.system is None else with_other_system(one, rival.system)) for one in prompts]
    replies = asker.ask(calls, workdir.reporter).by_key
    return {row: replies[call.key] for row, call in enumerate(calls) if replies[call.key]}


def _require_most(name: str, rival: AnyRival, answered: int, asked: int) -> None:
    if answered >= LEAST_ANSWERED * asked:
        return
    remedy = "Its context is too short for the others."
    if isinstance(rival, StoredRival):
        remedy = "Its file must have the recipe's prompts, word for word, each with an answer."
    elif isinstance(rival, HostedRival):
        remedy = "The others were refused, or empty. If it reasons first, raise its `max_tokens`."
    raise InputError(f"The rival {name} has an answer to only {answered:,} of {asked:,} test prompts. {remedy}")
