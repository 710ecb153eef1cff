import subprocess
import sys

import pytest

from rlhf_core.errors import InputError
from rlhf_core.evaluation.settings import GoldSettings
from rlhf_core.recipe import load_recipe
from rlhf_core.recipe.ignored_keys import ignored_key_notes
from rlhf_pipeline.flows.recipes import BUNDLED, find_recipe
from tests import tiny

SMALLEST = "name: bot\npolicy: {model: some/model}\npreferences: {sources: [votes.csv]}\n"
CONTRACT = """
version: 1
name: support-bot
seed: 0
rounds: 3
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
prompts: {source: prompts.jsonl}
preferences: {sources: [votes.csv]}
collect:
  prompts: 512
  responses: 4
  judge: {kind: model, model: some/reward-model}
reward:
  model: sentence-transformers/all-MiniLM-L6-v2
  ensemble: 1
  gate: {min_accuracy: 0.6}
optimize: {algorithm: ppo, steps: 200, batch_size: 32, max_new_tokens: 256, checkpoint_every: 20}
gold:
  every: 20
  prompts: 256
  judge: {kind: function, function: "checks.py:score"}
"""


def load(tmp_path, text, *overrides):
    (tmp_path / "recipe.yaml").write_text(text)
    return load_recipe(tmp_path / "recipe.yaml", overrides)


def test_the_documented_keys_load_with_paths_relative_to_the_recipe(tmp_path):
    for name in ("votes.csv", "checks.py"):
        (tmp_path / name).touch()
    recipe = load(tmp_path, CONTRACT, "optimize.learning_rate=1e-4", "reward.gate.enabled=false")
    assert [entry.source for entry in recipe.preferences.sources] == [str(tmp_path / "votes.csv")]
    assert recipe.gold_judge.function == f"{tmp_path}/checks.py:score"
    assert (recipe.optimize.learning_rate, recipe.optimize.steps) == (1e-4, 200)
    assert (recipe.reward.gate.enabled, recipe.reward.gate.min_accuracy) == (False, 0.6)


def test_gold_defaults_to_the_collection_judge_and_then_to_holdout(tmp_path):
    assert load(tmp_path, CONTRACT, "gold.judge=null").gold_judge.model == "some/reward-model"
    assert load(tmp_path, SMALLEST).gold_judge.kind == "holdout"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimise.steps=3", "unknown key 'optimise'. Did you mean 'optimize'"),
        ("optimize.lr=0.1", "Did you mean 'learning_rate'"),
        ("optimize.kl.bta=3", "`optimize.kl`, unknown key 'bta'. Did you mean 'beta'"),
        ("optimize.steps=0", "`optimize.steps` is 0. It should be greater than 0"),
        ("optimize.learning_rate=.nan", "finite"),
        ("gold.judge={kind: oracle}", "needs a `kind`"),
        ("gold.judge={kind: function, function: score}", "FILE.py:NAME"),
        ("gold.judge={kind: model}", "`gold.judge.model` is required"),
        ("preferences.sources=[]", "no source of reward"),
        ("preferences.sources=a.csv", "should be a list"),
        ("policy=gpt2", "section with keys"),
        ("name=../up", "cannot be a name"),
        ("name.first=x", "has no keys"),
        ("rounds", "a.b=value"),
        ("gold.judge={kind: model, model: bot/reward@latest}", "own reward"),
        ("version=2", "Upgrade"),
        ("reward={model: a, from: b}", "give one of"),
    ],
)
def test_a_bad_value_is_named(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, SMALLEST, override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a recipe"),
        ("name: [a\nb", "line 2"),
        (SMALLEST + "name: again", "line 4.*given twice"),
        ("name: a\npolicy: {model: b}\nreward: {from: c}", "no prompts"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_recipes_load(name):
    assert find_recipe(name).name == name


def test_checking_a_recipe_or_a_file_loads_nothing_heavy(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,chosen,rejected\na,b,c\n")
    script = f"""
import sys
from rlhf_pipeline.flows.cli.main import main
assert main(["data", "check", {str(tmp_path / "a.csv")!r}]) == 0
assert main(["run", "demo", "--set", "round=1"]) == 2
print({{"torch", "transformers", "prefect", "mlflow"}} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("set()\n")


@pytest.mark.parametrize("key", ["reward.ensemble=2", "optimize.length_penalty=0.1", "reward.criteria={safe: {}}"])
def test_dpo_refuses_what_only_a_reward_would_use(tmp_path, key):
    (tmp_path / "recipe.yaml").write_text(SMALLEST)
    with pytest.raises(InputError, match=f"{key.partition('=')[0]}` needs a reward"):
        load_recipe(tmp_path / "recipe.yaml", ["optimize.algorithm=dpo", key])


def notes_on(tmp_path, *overrides):
    return ignored_key_notes(load_recipe(tiny.write_project(tmp_path), overrides))


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        (["optimize.algorithm=grpo", "optimize.critic.clip=1"], "`grpo` ignores `optimize.critic`."),
        (["optimize.algorithm=rloo", "optimize.gamma=0.9"], "`rloo` ignores `optimize.gamma`."),
        (["optimize.dpo.beta=0.2", "optimize.grpo.skip_equal=true"], "`ppo` ignores `optimize.grpo`, `optimize.dpo`."),
        (["optimize.algorithm=rejection-sampling", "optimize.kl.beta=1"], "ignores `optimize.kl.beta`."),
        (["optimize.algorithm=kto", "reward=null", "optimize.clip=0.1"], "`kto` ignores `optimize.clip`."),
        (["optimize.algorithm=dpo"], "`reward.epochs`, `reward.learning_rate`, since no reward model is trained."),
        (["collect.oversample=3"], "`collect.oversample`, since `collect.choose` is random."),
        (["hardware.server.url=http://127.0.0.1:1"], "`hardware.server`, since `hardware.generator` is built-in."),
        (["split.judge=0.3"], "`split.judge`, since gold is not a `holdout` judge."),
    ],
)
def test_a_key_that_nothing_reads_is_named(tmp_path, overrides, note):
    assert notes_on(tmp_path) == []
    (found,) = notes_on(tmp_path, *overrides)
    assert found.endswith(note)


def test_null_removes_a_section(tmp_path):
    overrides = ["collect=null", "reward=null", "reward.judge={kind: json}", "gold=null"]
    recipe = load_recipe(tiny.write_project(tmp_path), overrides)
    assert (recipe.collect, recipe.reward.epochs, recipe.gold.prompts) == (None, 1, GoldSettings().prompts)


def test_aliases_that_multiply_are_refused_before_they_are_expanded(tmp_path):
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x]"]
    lines += [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]" for n in range(1, 20)]
    (tmp_path / "recipe.yaml").write_text("\n".join(lines))
    with pytest.raises(InputError, match="aliases"):
        load_recipe(tmp_path / "recipe.yaml")


def test_null_turns_the_best_of_preview_off_and_gives_other_sections_their_defaults():
    gold = GoldSettings.model_validate({"best_of": None, "guards": None})
    assert (gold.best_of, gold.guards) == (None, GoldSettings().guards)
