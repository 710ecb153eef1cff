"""A round keeps the defaults with which it opened, and follows every change that the user makes."""

import pytest

from rlhf_core.recipe import load_recipe
from rlhf_core.recipe.round_settings import RoundSettings
from tests import tiny


@pytest.fixture
def path(tmp_path):
    return tiny.write_project(tmp_path)


def stored_by_another_release(path, **defaults):
    stored = RoundSettings.of(load_recipe(path)).model_dump(mode="json")
    assert defaults.keys() <= stored["defaults"].keys()
    return RoundSettings(defaults=stored["defaults"] | defaults)


def test_under_the_same_release_nothing_changes(path):
    stored = RoundSettings.model_validate_json(RoundSettings.of(load_recipe(path)).model_dump_json())
    applied = stored.applied_to(load_recipe(path))
    assert applied == load_recipe(path) and not applied.sets("optimize.epochs")


def test_a_stored_default_holds_until_the_recipe_sets_the_key(path):
    stored = stored_by_another_release(path, **{"optimize.kl.beta": 0.3, "policy.stop_after": ["."]})
    applied = stored.applied_to(load_recipe(path))
    assert (applied.optimize.kl.beta, applied.policy.stop_after) == (0.3, (".",))
    assert stored.applied_to(load_recipe(path, ["optimize.kl.beta=0.05"])).optimize.kl.beta == 0.05


def test_a_judge_of_another_kind_takes_none_of_the_last_ones_defaults(path):
    stored = stored_by_another_release(path, **{"collect.judge(function).timeout": 7})
    assert stored.applied_to(load_recipe(path)).collect.judge.timeout == 7
    assert stored.applied_to(load_recipe(path, ["collect.judge={kind: llm, model: m}"])).collect.judge.timeout == 120


def test_a_round_that_revises_stores_its_defaults_too(tmp_path):
    path = tiny.write_project(tmp_path, revise={"model": "m", "principles": ["Be kind."]})
    stored = stored_by_another_release(path, **{"revise.revisions": 3})
    assert stored.applied_to(load_recipe(path)).revise.revisions == 3


def test_what_the_user_wrote_is_not_copied(path):
    assert not {"name", "optimize.steps"} & RoundSettings.of(load_recipe(path)).defaults.keys()
