import random
import re
from html import unescape

import pytest

from rlhf_pipeline.flows.labelling.markdown import as_html


def shown(text):
    return unescape(re.sub(r"<[^>]*>", "", as_html(text)))


@pytest.mark.parametrize(
    "text",
    [
        *["2*3*4 = 24", "2**3**4", "__init__", r"\d+\.\d+", r"C:\_tmp\*", "src/**/*.py and lib/**", "*args, **kwargs"],
        *[">>> 1 > 0", "~5 to ~~7~~", "# a comment #", "a\n===", "***", "- 5\n+ 3", "3. c\n7) g", "&amp; <b>"],
        "a | b\n--|--\n1 | 2 | 3",
        "a | b\n--|--\n1 \\| 2 | 3",
    ],
)
def test_code_and_arithmetic_keep_every_character(text):
    assert "".join(shown(text).split()) == "".join(text.split())


@pytest.mark.parametrize("text", ["if x:\n  # note\n  y = 1\nz = 2", "a:\n  b: 1\n\n  c: 2", "f(**a,**{})"])
def test_code_without_a_fence_is_shown_exactly(text):
    assert shown(text) == text


def test_markdown_is_still_set():
    html = as_html("## Steps\n\n1. Open **Orders**\n2. Run `a*b`\n\n| x | y |\n|:--|--:|\n| 1 | -2 |\n\n```py\nz\n```")
    assert all(part in html for part in ("<h2>", "<li>", "<strong>Orders<", "<code>a*b<", ">-2</td>", "<code>z"))


def test_no_letter_digit_or_sign_of_a_random_text_is_lost():
    draw = random.Random(0)
    pieces = [*"ab12_\\#>+.)[]<&!=*`|- ", "\n", "\n\n", "    ", "```", "|--|--|\n", "1. ", "- "]
    for _ in range(2000):
        text = "".join(draw.choices(pieces, k=draw.randint(1, 20)))
        assert re.sub(r"[\s*`|-]", "", shown(text)) == re.sub(r"[\s*`|-]", "", text), text
