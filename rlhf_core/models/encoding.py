"""The one place where prompts and responses become tokens: for training, scoring and RL alike."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from rlhf_core.data.records import Message, Prompt, as_dicts, as_messages
from rlhf_core.errors import InputError, brief
from rlhf_core.models.settings import TextFormat

Tokens = tuple[int, ...]


class Encoder:
    """Formats: `chat` (the tokenizer's template), `plain` (the response carries on from the prompt),
    `pair` (two segments, as encoders take them) and `response` (the response alone).
    """

    def __init__(self, tokenizer: Any, text_format: TextFormat = "auto") -> None:
        if text_format == "auto":
            text_format = "chat" if tokenizer.chat_template else "plain"
        if text_format == "chat" and not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template. Set its `format` to `plain`.")
        self.tokenizer = tokenizer
        self.format: TextFormat = text_format
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted(token for token in {*added, *tokenizer.all_special_tokens} if len(token) > 1)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def prompt(self, prompt: Prompt, limit: int) -> Tokens:
        """The tokens after which a response starts."""
        tokens = self._encode(prompt, None)
        if len(tokens) > limit:
            tokens = self._encode(_shorten(prompt, lambda short: len(self._encode(short, None)) <= limit), None)
        if len(tokens) > limit:
            raise InputError(
                f"The chat template alone is longer than {limit} tokens. Raise `policy.max_prompt_tokens`."
            )
        return tokens

    def answer(self, prompt: Prompt, response: str, limit: int) -> Tokens:
        """A prompt with its response. The prompt gives way first, down to a quarter of the room; then the response."""
        tokens = self._encode(prompt, response)
        if len(tokens) <= limit:
            return tokens
        frame = len(self._encode(_keep_last(_recent_turns(prompt)[-1], 0), ""))
        if frame >= limit:
            raise InputError(f"The text format alone takes {frame} tokens. Raise `max_length` above that.")
        floor = frame + (limit - frame) // 4
        short = _shorten(prompt, lambda p: len(self._encode(p, response)) <= limit or len(self._encode(p, "")) <= floor)
        kept = _longest(len(response), lambda count: len(self._encode(short, response[:count])) <= limit)
        return self._encode(short, response[:kept])

    def prompts(self, prompts: Sequence[Prompt], limit: int) -> list[Tokens]:
        """`prompt` for each, with one call to the tokenizer for all that fit."""
        whole = self._tokenize([self._segments(prompt, None) for prompt in prompts])
        return [own if len(own) <= limit else self.prompt(p, limit) for p, own in zip(prompts, whole, strict=True)]

    def answers(self, prompts: Sequence[Prompt], responses: Sequence[str], limit: int) -> list[Tokens]:
        """The same for `answer`."""
        pairs = list(zip(prompts, responses, strict=True))
        whole = self._tokenize([self._segments(*pair) for pair in pairs])
        return [own if len(own) <= limit else self.answer(*p, limit) for p, own in zip(pairs, whole, strict=True)]

    def response(self, prompt: Prompt, response: str) -> Tokens:
        """The tokens by which a policy would give this response, with any that its template closes a turn with."""
        before, whole = self._encode(prompt, None), self._encode(prompt, response)
        if whole[: len(before)] == before:
            return whole[len(before) :]
        # A token spans the join, which a policy that has already read its prompt could not produce.
        space = " " * (self.format == "plain" and not isinstance(prompt, str))
        return tuple(
            self.tokenizer(space + self._inert(response), add_special_tokens=False, verbose=False)["input_ids"]
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def continuation(self, prompt: Tokens, response: Sequence[int]) -> str:
        """A response's text. Some tokenizers drop a leading space unless they see what came before."""
        if self.format != "chat":
            before, whole = self.decode(prompt[-4:]), self.decode([*prompt[-4:], *response])
            if whole.startswith(before):
                return whole[len(before) :]
        return self.decode(response)

    def _encode(self, prompt: Prompt, response: str | None) -> Tokens:
        return self._tokenize([self._segments(prompt, response)])[0]

    def _segments(self, prompt: Prompt, response: str | None) -> tuple[str, ...]:
        if self.format == "chat":
            return (self._chat(prompt, response),)
        answer = self._inert(response or "")
        if self.format == "response":
            return (answer,)
        if isinstance(prompt, str):
            text = self._inert(prompt)
        else:
            text = "\n\n".join(f"{message.role.capitalize()}: {self._inert(message.content)}" for message in prompt)
        if self.format == "pair":
            return text, answer or " "
        if not isinstance(prompt, str):
            text, answer = text + "\n\nAssistant:", answer and " " + answer.removeprefix(" ")
        return (text + answer,)

    def _chat(self, prompt: Prompt, response: str | None) -> str:
        turns = as_messages(prompt) + (() if response is None else (Message("assistant", response),))
        messages = as_dicts(tuple(replace(turn, content=self._inert(turn.content)) for turn in turns))
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=response is None)
        except TemplateError as error:
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} refuses the conversation that starts "
                f"{turns[0].content[:60]!r} ({brief(error)}). Change its roles to ones that the template takes."
            ) from error

    def _tokenize(self, texts: Sequence[tuple[str, ...]]) -> list[Tokens]:
        if not texts:
            return []
        special, start = self.format != "chat", self.tokenizer.bos_token_id  # a template writes its own BOS
        encoded = self.tokenizer(*map(list, zip(*texts, strict=True)), add_special_tokens=special, verbose=False)
        nothing = (start if start is not None else self.tokenizer.eos_token_id or 0,)
        return [tuple(tokens) or nothing for tokens in encoded["input_ids"]]

    def _inert(self, text: str) -> str:
        """Break up spelled-out control tokens with a zero-width space, so that text cannot forge a turn."""
        return self._special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def token_types(self, tokens: Tokens) -> list[int]:
        """Which segment each token is in, for BERT's family."""
        separator = self.tokenizer.sep_token_id
        first = tokens.index(separator) + 1 if self.format == "pair" and separator in tokens else len(tokens)
        return [0] * first + [1] * (len(tokens) - first)


def _recent_turns(prompt: Prompt) -> list[Prompt]:
    """The prompt, then with ever fewer of its oldest turns. Each keeps the system message and starts at a user's."""
    if isinstance(prompt, str):
        return [prompt]
    system = prompt[:1] if prompt[0].role == "system" else ()
    return [prompt, *(system + prompt[i:] for i in range(len(system) + 1, len(prompt)) if prompt[i].role == "user")]


def _keep_last(prompt: Prompt, characters: int) -> Prompt:
    if isinstance(prompt, str):
        return prompt[max(0, len(prompt) - characters) :]
    kept = []
    for message in reversed(prompt):
        kept.append(replace(message, content=message.content[max(0, len(message.content) - characters) :]))
        characters -= len(kept[-1].content)
    return tuple(reversed(kept))


def _shorten(prompt: Prompt, fits: Callable[[Prompt], bool]) -> Prompt:
    """Drop the oldest turns and then, if the last alone is too long, its oldest characters."""
    options = _recent_turns(prompt)
    index = bisect_left(options, True, key=fits)
    if index < len(options):
        return options[index]
    total = sum(len(message.content) for message in as_messages(options[-1]))
    return _keep_last(options[-1], _longest(total, lambda count: fits(_keep_last(options[-1], count))))


def _longest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `most` that was seen to fit, or 0."""
    return most if fits(most) else bisect_left(range(1, most), True, key=lambda count: not fits(count))
