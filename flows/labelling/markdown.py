"""Rendering an answer's Markdown as HTML that is safe to put in the page, and that hides nothing of its meaning.

Answers hold code and arithmetic, where `*`, `_`, `\\`, `#` and `>` are not markup. So only code, tables, lists,
headings and bold words are set as such, and lists and headings keep their marks. HTML, links and images stay text.
"""

import re
from html import escape, unescape
from textwrap import indent
from typing import Any

from markdown_it import MarkdownIt

# Two stars round whole words. In `2**3**4` and `src/**/*.py` they are something else.
_BOLD = re.compile(r"(?<![\w*/])\*\*(?=[\w&(])([^*\n]*[^\s*/,(])\*\*(?![\w*/({\[])")
# What may go when a text is set: white space, the marks round code and bold words, and a table's frame.
_TABLE_RULE = re.compile(r"^(?=.*\|)[\s|:-]+$", re.MULTILINE)
_FRAME = re.compile(r"[\s`|]|\*\*|~~~+")


def _text(renderer: Any, tokens: Any, index: int, *details: Any) -> str:
    return _BOLD.sub(r"<strong>\1</strong>", escape(tokens[index].content))


def _indented_code(renderer: Any, tokens: Any, index: int, *details: Any) -> str:
    """Markdown takes four spaces off an indented block. In code that has no fence, they are part of its meaning."""
    return f"<pre><code>{escape(indent(tokens[index].content, '    '))}</code></pre>"


def _fenced_code(renderer: Any, tokens: Any, index: int, *details: Any) -> str:
    token = tokens[index]
    return f'<pre><span class="language">{escape(token.info)}</span><code>{escape(token.content)}</code></pre>'


def _list_item(renderer: Any, tokens: Any, index: int, *details: Any) -> str:
    """A browser would number the items anew, and show `+` and `-` as the same bullet."""
    return f'<li><span class="mark">{escape(tokens[index].info + tokens[index].markup)}</span>'


def _heading(renderer: Any, tokens: Any, index: int, *details: Any) -> str:
    return f'<{tokens[index].tag}><span class="mark">{tokens[index].markup}</span> '


def _always_shown(tag: str) -> Any:
    return lambda *details: tag


# Without the rule `newline`, a paragraph keeps its line breaks and each line's indentation.
_PARSER = MarkdownIt("zero").enable(["code", "fence", "backticks", "table", "list", "heading"])
_PARSER.add_render_rule("text", _text)
_PARSER.add_render_rule("code_block", _indented_code)
_PARSER.add_render_rule("fence", _fenced_code)
_PARSER.add_render_rule("list_item_open", _list_item)
_PARSER.add_render_rule("heading_open", _heading)
_PARSER.add_render_rule("paragraph_open", _always_shown("<p>"))  # also in a list
_PARSER.add_render_rule("paragraph_close", _always_shown("</p>"))


def as_html(text: str) -> str:
    """Where Markdown would drop something, such as the cells of a row that is too long, the text is shown as it is."""
    html = _PARSER.render(text)
    shown = unescape(re.sub(r"<[^>]*>", "", html))
    is_faithful = _meaning(shown) == _meaning(text) and not _loses_indentation(text)
    return html if is_faithful else f"<p>{escape(text)}</p>"


def _loses_indentation(text: str) -> bool:
    """Whether a paragraph or a heading starts indented, as in code without a fence. Markdown would move it left."""
    lines = re.split(r"\r\n?|\n", text.removeprefix(" "))
    blocks = [token for token in _PARSER.parse(text) if token.type in ("paragraph_open", "heading_open")]
    return any(lines[token.map[0]][:1].isspace() for token in blocks if token.map and token.level == 0)


def _meaning(text: str) -> str:
    return _FRAME.sub("", _TABLE_RULE.sub("", text))
