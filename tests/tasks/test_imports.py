import json
from dataclasses import replace

import pytest

from rlhf_core.data.settings import PreferenceSource
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.store.lease import exclusive
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.tasks import imports
from rlhf_pipeline.tasks.gather import gather_preferences
from rlhf_pipeline.tasks.wiring.context import RoundContext
from tests import tiny

MISREAD = {"chosen": "rejected", "rejected": "chosen"}


@pytest.fixture
def context(workspace, tmp_path):
    name = tmp_path.name.replace("_", "-").lower()
    with exclusive(workspace, name):
        yield RoundContext(workspace, name, name, recipe=recipe(name))


def recipe(name, **sections):
    unused = {"policy": {"model": "unused"}, "prompts": {"source": "unused.txt"}}
    return Recipe(name=name, reward={"judge": {"kind": "math"}}, **unused, **sections)


def with_sections(context, **sections):
    return replace(context, recipe=recipe(context.name, **sections))


def by_hand(context, file, **options):
    return imports.import_by_hand(context, PreferenceSource(source=str(file), **options))


def misread_by_an_older_reader(context, file):
    read = imports.read_preferences
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(imports, "READER_VERSION", imports.READER_VERSION - 1)
        patch.setattr(imports, "read_preferences", lambda _: read(PreferenceSource(source=str(file), columns=MISREAD)))
        return by_hand(context, file)


def misread_with_other_options(context, file):
    return by_hand(context, file, columns=MISREAD)


def gather(context):
    return gather_preferences.fn(context, imports.import_preferences.fn(context))


def finish_a_round(context, monkeypatch):
    gathered = gather(context)
    monkeypatch.setattr(RoundContext, "last_preferences", lambda _: gathered)


def winners(context, ref):
    comparisons = load_comparisons(context.registry, ref)
    return [each.texts[vote.ranks.index(0)].split()[-1] for each in comparisons for vote in each.votes]


def test_a_recipes_files_are_read_again_once_the_reader_has_changed(context, tmp_path, monkeypatch):
    answers = tmp_path / "answers.jsonl"
    answers.write_text(json.dumps({"prompt": "the film is", "response": "good"}))
    pairs = tiny.write_pairs(tmp_path / "pairs.jsonl", 4)
    context = with_sections(context, preferences={"sources": [str(pairs)]}, sft={"sources": [str(answers)]})

    def stored():
        return {*imports.import_preferences.fn(context), *imports.import_demonstrations.fn(context)}

    old = stored()
    assert stored() == old
    monkeypatch.setattr(imports, "READER_VERSION", imports.READER_VERSION + 1)
    assert len(stored() - old) == 2


def test_an_import_that_a_newer_reader_reads_alike_stays(context, tmp_path, monkeypatch):
    file = tiny.write_pairs(tmp_path / "pairs.jsonl", 4)
    old = by_hand(context, file)
    monkeypatch.setattr(imports, "READER_VERSION", imports.READER_VERSION + 1)
    assert by_hand(context, file.rename(tmp_path / "moved.jsonl")) == old


@pytest.mark.parametrize("misread", [misread_by_an_older_reader, misread_with_other_options])
def test_a_misread_file_that_has_moved_replaces_its_votes(context, tmp_path, monkeypatch, misread):
    file = tiny.write_pairs(tmp_path / "pairs.jsonl", 30)
    misread(context, file)
    finish_a_round(context, monkeypatch)
    assert winners(context, gather(context)) == ["bad"] * 30

    moved = file.rename(tmp_path / "moved.jsonl")
    assert by_hand(context, moved) == by_hand(context, moved)
    assert winners(context, gather(context)) == ["good"] * 30


def test_an_excluded_file_stays_out_when_it_is_read_again_under_another_name(context, tmp_path, monkeypatch):
    file = tiny.write_pairs(tmp_path / "excluded.jsonl", 30)
    misread_by_an_older_reader(context, file)
    by_hand(context, tiny.write_pairs(tmp_path / "kept.jsonl", 4, chosen="fine"))
    context = with_sections(context, preferences={"exclude": {"sources": ["excluded.jsonl"]}})
    finish_a_round(context, monkeypatch)

    by_hand(context, file.rename(tmp_path / "moved.jsonl"))
    assert winners(context, gather(context)) == ["fine"] * 4
