import json

import pytest

from rlhf_core.data.settings import PreferenceSource
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.store.lease import exclusive
from rlhf_pipeline.artifacts.versions.data import imported_by_hand
from rlhf_pipeline.tasks import imports
from rlhf_pipeline.tasks.wiring.context import RoundContext
from tests import tiny


def by_hand(context):
    imports.import_by_hand(context, PreferenceSource(source=context.recipe.preferences.sources[0].source))
    return imported_by_hand(context.registry, context.name)


@pytest.mark.parametrize(
    ("name", "store"),
    [
        ("reread-by-hand", by_hand),
        ("reread-preferences", imports.import_preferences.fn),
        ("reread-demonstrations", imports.import_demonstrations.fn),
    ],
)
def test_a_file_is_read_again_once_the_reader_has_changed(workspace, tmp_path, monkeypatch, name, store):
    answers = tmp_path / "answers.jsonl"
    answers.write_text(json.dumps({"prompt": "the film is", "response": "good"}))
    recipe = Recipe(
        name=name,
        policy={"model": "unused"},
        preferences={"sources": [str(tiny.write_pairs(tmp_path / "pairs.jsonl", 4))]},
        sft={"sources": [str(answers)]},
    )
    context = RoundContext(workspace, name, name, recipe=recipe)
    with exclusive(workspace, name):
        (old,) = store(context)
        assert store(context) == [old]
        monkeypatch.setattr(imports, "READER_VERSION", imports.READER_VERSION + 1)
        (new,) = store(context)
        assert store(context) == [new] != [old]
