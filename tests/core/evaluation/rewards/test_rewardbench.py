import math

import pytest

from rlhf_core.evaluation.rewards.outcomes import judge_comparisons
from rlhf_core.evaluation.rewards.rewardbench import SECTIONS, VERSION_2_SUBSETS, score_benchmark
from tests.core.data.reading import read, read_rows
from tests.core.policy.training import Scoring


def scored(comparisons, function):
    return score_benchmark(comparisons, judge_comparisons(Scoring(function), comparisons).scores)


@pytest.fixture
def second(tmp_path):
    def row(subset, identifier, chosen):
        return {"id": identifier, "subset": subset, "prompt": identifier, "chosen": chosen, "rejected": ["x", "y", "z"]}

    rows = [row(subset, subset, ["right"]) for subset in VERSION_2_SUBSETS[:-1]]
    rows += [row("Ties", "ref:0", ["right"]), row("Ties", "tied:0", ["right", "right too"])]
    return read_rows(tmp_path, *(fields | {"num_correct": len(fields["chosen"])} for fields in rows)).records


def test_first_version_weights(tmp_path):
    names = [name for weights in SECTIONS.values() for name in weights]
    rows = [{"prompt": "p", "chosen": name, "rejected": "no", "subset": name} for name in names]
    comparisons = read_rows(tmp_path, *rows).records
    assert scored(comparisons, lambda text: 1.0).score == 0
    maths_only = scored(comparisons, lambda text: float(text == "math-prm"))
    assert (maths_only.sections["Reasoning"], maths_only.score, maths_only.missing) == (0.5, 0.125, [])


def test_second_version_check_values(second):
    assert scored(second, lambda text: 1.0).score == pytest.approx(0.2083, abs=5e-5)
    assert scored(second, lambda text: float("right" in text)).sections["Ties"] == pytest.approx(1.01)


def test_ties_punish_a_spread_among_correct_answers(second):
    result = scored(second, lambda text: {"right": 1.0, "right too": 5.0}.get(text, 0.0))
    assert result.sections["Ties"] == pytest.approx(0.6 + 0.01 * math.tanh(1 / 4 - 1))


def test_length_on_llmbar(reference_data):
    result = scored(read(reference_data / "llmbar/rewardbench_rows.jsonl").records, len)
    assert result.sections == {"Chat Hard": pytest.approx(0.2697, abs=5e-5)}
    wins = {"neighbor": 16 / 134, "GPTInst": 12 / 92, "GPTOut": 21 / 47, "manual": 8 / 46}
    assert result.subsets == pytest.approx({"llmbar-natural": 0.56} | {f"llmbar-adver-{k}": v for k, v in wins.items()})
    assert "mt-bench-hard" in result.missing
