from typing import get_args, get_origin

import pytest

from rlhf_core.recipe import Recipe
from rlhf_core.settings import Section
from rlhf_pipeline.tasks.wiring import cache_keys
from rlhf_pipeline.tasks.wiring.cache_keys import essentials

WITH_A_USERS_KEY = [
    lambda key, value: {"gold": {"suites": {key: {"max_drop": value}}}},
    lambda key, value: {"reward": {"criteria": {key: {"weight": value}}}},
    lambda key, value: {"reward": {"gate": {"slices": {key: {key: value}}}}},
    lambda key, value: {"collect": {"judge": {"schema": {"properties": {key: {"const": value}}}}}},
    lambda key, value: {"gold": {"suites": {"a": {"judge": {"schema": {"properties": {key: {"const": value}}}}}}}},
]


@pytest.mark.parametrize("key", ["source", "model", "timeout"])
@pytest.mark.parametrize("settings", WITH_A_USERS_KEY)
def test_a_users_key_counts_whatever_it_is_called(settings, key):
    assert essentials(settings(key, 1)) != essentials(settings(key, 2))


def test_where_a_file_lies_does_not_count():
    here, there = ({"gold": {"suites": {"model": {"source": path, "max_drop": 0}}}} for path in ("/a", "/b"))
    assert essentials(here) == essentials(there)


def keys_of_mappings(annotation, key=None):
    if get_origin(annotation) is dict:
        yield key
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield from keys_of_mappings(field.annotation, field.alias or name)
    for argument in get_args(annotation):
        yield from keys_of_mappings(argument, key)


def test_every_mapping_in_a_recipe_is_known_to_hold_users_keys():
    # `exclude` is no mapping, but its `sources` must count.
    assert {*keys_of_mappings(Recipe), "exclude"} == cache_keys.NAMED_SECTIONS | cache_keys.USERS_DATA
