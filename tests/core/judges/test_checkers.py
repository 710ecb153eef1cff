import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import TypeAdapter, ValidationError

from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import PromptRow
from rlhf_core.data.settings import PromptSettings
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request, score_each
from rlhf_core.judges.checkers import Checker
from rlhf_core.judges.settings import ScorerSettings


def checker(kind, **keys):
    return Checker(TypeAdapter(ScorerSettings).validate_python({"kind": kind, **keys}))


def verdicts(judge, texts, **row):
    return judge.score([Request("A question", tuple(texts), row)])


def test_every_gsm8k_answer_passes_and_none_with_its_final_number_changed(reference_data):
    rows, judge = read_prompts(PromptSettings(source=str(reference_data / "gsm8k/test.jsonl"))).records, checker("math")
    right = [row.extra["answer"] for row in rows]
    wrong = [re.sub(r"[\d,]+$", lambda final: f"{int(final[0].replace(',', '')) + 1:,}", text) for text in right]
    assert score_each(judge, rows, right) == [1.0] * 1319
    assert score_each(judge, rows, wrong) == [0.0] * 1319


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            1200,
            ["So it costs $1,200.", r"3 and 4 give \boxed{1200}", "#### 1200.0"],
            ["1200 less 1 is 1199", "", "-1200"],
        ),
        (r"\frac{1}{2}", ["The answer is 0.5", "$1/2$"], ["2", "one half"]),
        ("9 - 9 = 0\n#### 0", ["0"], ["9"]),
        (0, ["It is 0."], ["None"]),
        (12, ["It is 12.", "So 12", "答案是 12", "Это 12", "x = 12", "**12**"], ["It is 13.", "12x"]),
        ("(3, 4)", [r"They cross at \boxed{(3, 4)}.", "(3,4)"], [r"It is \boxed{4}.", r"\boxed{(4, 3)}"]),
        ("2x+1", [r"\boxed{2x+1}", "$1 + 2x$"], [r"\boxed{2}", r"\boxed{1}"]),
        ("2x+1", ["The answer is 2x+1.", "So we get 1 + 2x"], ["The answer is 3x+1"]),
        (1, ["Since 2x+1 = 3, the answer is 1."], ["The answer is 2x+1"]),
        ("(3, 4)", ["The point is (3, 4)"], ["The point is (5, 4)"]),
        ("2\u221a3", ["It comes to 2*sqrt(3)."], ["3"]),
        ("x = 2 or x = 3", ["x=2 or x=3"], ["x=5 or x=3"]),
        ("xyz + 1", [r"\boxed{1 + xyz}"], ["1"]),
        ("1.5 million", ["1500000", "It is 1.5 million."], ["1.5"]),
        ("3 1/2", ["3.5", "3\u00bd"], ["1/2"]),
        ("B", ["The answer is B."], ["The answer is C."]),
        ("6+9i", [r"\boxed{6 + 9i}"], [r"\boxed{6}"]),
        ("x^2+3x", [r"\boxed{x(x+3)}"], [r"\boxed{x^2}"]),
        ("sqrt(2)/2", [r"\boxed{\frac{\sqrt2}{2}}"], [r"\boxed{2}"]),
        ("[2,5)", [r"\boxed{[2,5)}"], [r"\boxed{[2,5]}"]),
        (0.00001, [r"\boxed{0.00001}", "1e-5"], [r"\boxed{1}", r"\boxed{0}"]),
        (["42"], [r"\boxed{42}", "#### 42\nI checked it 3 times."], ["#### 3\nI checked it 42 times."]),
        ("-5", ["The answer is \u22125."], ["The answer is 5."]),
        (r"\frac{1}{2^{99}}", [r"\boxed{2^{-99}}"], [r"\boxed{\frac{1}{2^{98}}}"]),
    ],
)
def test_maths_reads_the_final_result_in_any_thread(reference, right, wrong):
    with ThreadPoolExecutor() as other:
        scores = other.submit(verdicts, checker("math"), [*right, *wrong], answer=reference).result()
    assert scores == [1.0] * len(right) + [0.0] * len(wrong)


def test_a_pattern_matches_a_part_or_the_whole_and_may_come_from_the_row():
    texts = [" 42\n", "It is 42", "no"]
    assert verdicts(checker("regex", pattern=r"\d+"), texts) == [1, 1, 0]
    assert verdicts(checker("regex", pattern=r"\d+", whole=True), texts) == [1, 0, 0]
    assert verdicts(checker("regex", column="rule"), texts, rule="^n") == [0, 0, 1]


def test_json_must_parse_and_fit():
    schema = {"type": "object", "required": ["age"], "properties": {"age": {"type": "number"}}}
    texts = ['{"age": 3}', '```json\n{"age": 3}\n```', '{"age": "3"}', '{"age": NaN}', 'Here: {"age": 3}', "[" * 99_999]
    assert verdicts(checker("json", schema=schema), texts) == [1, 1, 0, 0, 0, 0]
    assert verdicts(checker("json", column="form"), texts[:3], form=json.dumps(schema)) == [1, 1, 0]
    assert verdicts(checker("json"), texts) == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("keys", "row", "message"),
    [
        ({"kind": "math"}, {"result": 1}, "no `answer` .*result"),
        ({"kind": "math"}, {"answer": "nobody knows it"}, "no number"),
        ({"kind": "regex", "column": "rule"}, {"rule": "("}, "not a regular expression"),
        ({"kind": "json", "schema": {"type": "thing"}}, {}, "schema is not valid"),
    ],
)
def test_a_prompt_that_cannot_be_checked_is_named(keys, row, message):
    with pytest.raises(InputError, match=f"'A question'.*{message}"):
        checker(**keys).require_rows([PromptRow("A question", row)])


def test_a_schema_reads_nothing_from_outside(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(InputError, match="Put that in the schema itself"):
        verdicts(checker("json", schema={"$ref": (tmp_path / "other.json").as_uri()}), ["1"])


@pytest.mark.parametrize(
    ("keys", "message"), [({"kind": "regex"}, "one of"), ({"kind": "llm", "model": "m"}, "only compares")]
)
def test_settings_that_cannot_score_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        checker(**keys)
