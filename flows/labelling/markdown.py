"""Rendering an answer's Markdown as HTML that is safe to put in the page.

HTML in the text stays text. So do links and images, whose address a labeller should see and a browser must not fetch.
"""

from html import escape
from textwrap import indent
from typing import Any

from markdown_it import MarkdownIt


def _as_indented(renderer: Any, tokens: Any, index: int, options: Any, environment: Any) -> str:
    """Markdown takes four spaces off an indented block. In code that has no fence, they are part of its meaning."""
    return f"<pre><code>{escape(indent(tokens[index].content, '    '))}</code></pre>"


def _always_shown(tag: str) -> Any:
    return lambda *details: tag


_PARSER = MarkdownIt("js-default", {"html": False})
# Without `newline`, a paragraph keeps its line breaks and each line's indentation, which the style sheet then shows.
_PARSER.disable(["link", "image", "autolink", "reference", "entity", "newline"])
_PARSER.add_render_rule("code_block", _as_indented)
_PARSER.add_render_rule("paragraph_open", _always_shown("<p>"))  # also in a list
_PARSER.add_render_rule("paragraph_close", _always_shown("</p>"))


def as_html(text: str) -> str:
    return _PARSER.render(text)
