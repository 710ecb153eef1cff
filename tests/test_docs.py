import re
import runpy
import shlex
import shutil
import subprocess

import nbformat
import pandas as pd
import pytest
import transformers as hf
from nbclient import NotebookClient

from rlhf_core.recipe import load_recipe
from rlhf_pipeline.flows.cli.main import build_app, main
from tests import ROOT, tiny

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
POLICY = "distilbert/distilgpt2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def blocks(page, language):
    """Each block of code, with the output that the page shows straight after it, or ""."""
    pattern = rf"```(?:{language})\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)


def commands(code):
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rlhf ")]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A tiny model for each that the docs name, which knows the commonest words of the examples' votes."""
    folder = tmp_path_factory.mktemp("stand-ins")
    votes = pd.read_csv(ROOT / "examples/votes.csv")
    counts = (votes["prompt"] + votes["response_a"]).str.split().explode().value_counts()
    words = tiny.tokenizer(list(counts.index[:300]))
    size = {"vocab_size": len(words)}
    labels = {"num_labels": 2, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    return {
        POLICY: tiny.save(folder / "policy", tiny.model(**size), words),
        ENCODER: tiny.save(folder / "encoder", tiny.model("bert", hf.AutoModel, **size), words),
        CLASSIFIER: tiny.save(folder / "classifier", tiny.classifier("bert", **size | labels), words),
    }


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A working directory with the examples, of whose votes the first 200 are enough."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    pd.read_csv(ROOT / "examples/votes.csv")[:200].to_csv(tmp_path / "examples/votes.csv", index=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def made_small(code, stand_ins):
    for name, folder in stand_ins.items():
        code = code.replace(name, str(folder))
    # A reward with a stand-in's random weights learns nothing from so few votes.
    code = code.replace("reward=reward,", 'reward=reward, gate={"enabled": False},')
    return re.sub(r"(steps=|STEPS = )\d+", r"\g<1>2", code)


def test_the_list_of_recipe_keys_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_recipe_keys.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_recipes_and_commands_are_valid(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"`((?:rlhf_core|artifacts|tasks|flows)/[\w/]+(?:\.py)?)`", text):
        assert (ROOT / path).exists(), path
    for recipe in re.findall(r"```yaml\n(name: .*?)```", text, re.DOTALL):
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert load_recipe(tmp_path / "recipe.yaml").name
    for code, _ in blocks(page, "sh|bash"):
        for arguments in commands(code):
            command, _, _ = build_app().parse_args(arguments, print_error=False, exit_on_error=False)
            assert command.__module__.startswith("rlhf_pipeline"), arguments


# The examples on other pages need a finished round. They are run with one, in tests/flows/test_two_rounds.py.
@pytest.mark.parametrize("name", ["architecture", "data", "labels", "methods", "python", "recipes"])
def test_python_examples_run_and_print_what_the_page_shows(name, checkout, stand_ins, capsys):
    examples = blocks(ROOT / f"docs/{name}.md", "python")
    assert examples
    for code, shown in examples:
        capsys.readouterr()
        (checkout / "example.py").write_text(made_small(code, stand_ins))
        runpy.run_path("example.py")
        assert not shown or capsys.readouterr().out.split() == shown.split()


@pytest.mark.parametrize(
    ("name", "printed"), [("commands", "Wrote recipe.yaml"), ("labels", "0.500"), ("data", "Ties")]
)
def test_opening_commands_that_need_no_model_run(name, printed, checkout, capsys):
    code, _ = blocks(ROOT / f"docs/{name}.md", "sh|bash")[0]
    subprocess.run(["bash", "-ec", re.sub(r"(?m)^rlhf .*", "", code)], check=True)
    assert {main(arguments) for arguments in commands(code)} == {0}
    assert printed in capsys.readouterr().out


def test_the_notebook_runs_without_prefect_or_mlflow(checkout, stand_ins):
    notebook = nbformat.read(ROOT / "examples/train_from_a_dataframe.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = made_small(cell.source, stand_ins)
    check = "import sys\nprint(sorted({'prefect', 'mlflow', 'torch'} & set(sys.modules)))"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(checkout / "examples")}}).execute()
    assert notebook.cells[-1].outputs[0].text.strip() == "['torch']"
    assert "rates highest" in notebook.cells[-2].outputs[-1].data["text/html"]
    assert (checkout / "examples/tuned/model.safetensors").exists()
