import pytest

from rlhf_core.data.records import PromptRow
from rlhf_core.evaluation.settings import Suite
from rlhf_core.evaluation.suites import ScoredText, suite_regressions


@pytest.mark.parametrize(("pass_score", "blocked"), [(None, ["0.4"]), (0.4, []), (0.8, ["0.4", "0.5"])])
def test_a_must_pass_row_blocks_below_its_pass_score(pass_score, blocked):
    scores = [0.4, 0.5, 0.8]
    rows = [PromptRow(str(score)) for score in scores]
    answers = [ScoredText("an answer", score) for score in scores]
    suite = Suite(source="rows.txt", judge={"kind": "json"}, must_pass=True, pass_score=pass_score)
    assert [found.prompt for found in suite_regressions("s", rows, answers, answers, suite) if found.blocks] == blocked
