import re

import pytest

from rlhf_core.credentials import HIDDEN, changes_no_result, hide_secrets, without_secrets
from rlhf_core.errors import InputError
from rlhf_core.recipe.overrides import with_override, with_secrets_set_aside
from tests import ROOT

SECRET = "Zq8-marked-0123456789"


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": SECRET},
        {"apiKey": SECRET},
        {"token": SECRET},
        {"db_password": SECRET},
        {"headers": {"X-Team": SECRET}},
        {"credentials": [{"value": SECRET}]},
        {"url": f"https://ann:{SECRET}@judge.example/v1"},
        {"url": f"https://judge.example/v1?mode=fast&access_token={SECRET}"},
        {"command": f"vllm serve m --api-key {SECRET}"},
        {"command": f"HF_TOKEN={SECRET} vllm serve m"},
        {"api_key_prod": SECRET},
        {"login": {"pw": SECRET}},
        {"url": f"https://judge.example/run?code={SECRET}"},
        {"store": f"postgresql://ann:a/{SECRET}@db/votes"},
        {"store": f"host=db password={SECRET}"},
        {"sent": [["Authorization", f"Basic {SECRET}"]]},
        {"sent": [{"name": "x-api-key", "value": SECRET}]},
        {"config": f'{{"api_key": "{SECRET}"}}'},
        {"note": f"sk-{SECRET}"},
    ],
)
def test_a_secret_is_known_by_its_name_or_its_shape(settings):
    safe = repr(without_secrets({"judge": settings}))
    assert SECRET not in safe and HIDDEN in safe


def test_no_key_of_a_recipe_is_taken_for_a_secret():
    page = (ROOT / "docs/recipe-keys.md").read_text()
    settings = dict.fromkeys(re.findall(r"^\| `(?:\w+\.)*(\w+)`", page, re.MULTILINE), "a value")
    assert len(settings) > 100 and without_secrets(settings) == settings


def test_a_key_in_the_environment_is_hidden_in_any_message(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    assert str(InputError(f"It sent {SECRET}.")) == hide_secrets(f"It sent {SECRET}.") == f"It sent {HIDDEN}."


def test_an_override_keeps_its_secret_in_the_environment(monkeypatch):
    monkeypatch.setenv("RLHF_GOLD_JUDGE_API_KEY", "")
    safe = with_secrets_set_aside(["seed=1", f"gold.judge.api_key={SECRET}"])
    assert safe == ["seed=1", "gold.judge.api_key=${RLHF_GOLD_JUDGE_API_KEY}"]
    assert with_override({}, safe[1]) == {"gold": {"judge": {"api_key": SECRET}}}
    monkeypatch.delenv("RLHF_GOLD_JUDGE_API_KEY")
    with pytest.raises(InputError, match="environment variable RLHF_GOLD_JUDGE_API_KEY"):
        with_override({}, safe[1])


def test_a_key_of_digits_stays_as_it_was_typed(monkeypatch):
    monkeypatch.setenv("MY_KEY", "0012345670")
    assert with_override({}, "api_key=${MY_KEY}") == {"api_key": "0012345670"}


def test_only_a_key_to_a_service_is_left_out_of_a_judges_identity():
    assert changes_no_result("api_key", SECRET)
    assert not any(changes_no_result(name, "walrus") for name in ("secret", "password", "answer_key"))
