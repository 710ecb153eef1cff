"""The one place where prompts and responses become tokens: for training, scoring and RL alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from rlhf_core.data.records import Prompt
from rlhf_core.errors import InputError
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.chat_template import ChatTemplate
from rlhf_core.models.settings import TextFormat
from rlhf_core.models.shortening import largest_fitting, without_middles, without_old_turns

Segments = tuple[str, ...]  # one input of a tokenizer: a text, or a pair of texts
_MATCHES_NOTHING = "(?!)"
# Of Qwen, Gemma 4, Mistral, LFM2, Llama and Granite.
TOOL_CALL_MARKERS = (
    '<tool_call> </tool_call> <|tool_call> <tool_call|> <|"|> [TOOL_CALLS] [ARGS] <|tool_call_start|> '
    "<|tool_call_end|> <|python_tag|> <|tool_call|>"
)
PROMPT_END_TOKENS = 24  # enough to hold the marker with which a prompt may open the reasoning


@dataclass(frozen=True)
class Exchange:
    """A prompt and one response to it, as token ids. An empty answer is its stop token.

    The response may be of several turns, end to end. What tools and users said between them is only in
    `later_prompts`, so nothing that is computed for each response token, such as a loss or KL, ever counts it.
    """

    prompt: Tokens
    response: Tokens
    loss_mask: tuple[bool, ...] | None = None  # for each token of the response, whether it is learned. Default: all
    # For each turn after the first: where in the response it starts, and all the tokens after which it was written.
    later_prompts: tuple[tuple[int, Tokens], ...] = ()

    @classmethod
    def of_turns(cls, turns: Sequence["Exchange"]) -> "Exchange":
        starts = accumulate(len(turn.response) for turn in turns)
        later_prompts = tuple((start, turn.prompt) for start, turn in zip(starts, turns[1:], strict=False))
        return cls(turns[0].prompt, sum((turn.response for turn in turns), ()), later_prompts=later_prompts)

    @property
    def turns(self) -> list["Exchange"]:
        """Each turn as an exchange of its own."""
        starts = [(0, self.prompt), *self.later_prompts]
        ends = [*(start for start, _ in self.later_prompts), len(self.response)]
        return [Exchange(prompt, self.response[start:end]) for (start, prompt), end in zip(starts, ends, strict=True)]

    @property
    def sequences(self) -> list[tuple[Tokens, list[int]]]:
        """What the model must read, each with the places in it that predict the response's tokens.

        Turns that carry on from one another are one sequence. One whose history a template rewrote starts another.
        """
        sequences: list[tuple[Tokens, list[int]]] = []
        for turn in self.turns:
            places = list(range(len(turn.prompt) - 1, len(turn.inputs)))
            if sequences and turn.prompt[: len(sequences[-1][0])] == sequences[-1][0]:
                places = sequences.pop()[1] + places
            sequences.append((turn.inputs, places))
        return sequences

    @property
    def learned(self) -> tuple[bool, ...]:
        """For each token of the response, whether a loss on a stored answer counts it."""
        return self.loss_mask or (True,) * len(self.response)

    @property
    def inputs(self) -> Tokens:
        """The tokens that the model reads for a single turn: all but the last, which is only predicted."""
        return self.prompt + self.response[:-1]


class Encoder:
    """A tokenizer, with the format in which its model reads a prompt and a response.

    The formats are `chat` (the tokenizer's template), `plain` (the response carries on from the prompt), `pair` (two
    segments, as encoders take them) and `response` (the response alone).
    """

    def __init__(
        self,
        tokenizer: Any,
        text_format: TextFormat = "auto",
        template_options: Mapping[str, Any] | None = None,
        *,
        fold_system: bool = False,
    ) -> None:
        if text_format == "auto":
            text_format = "chat" if tokenizer.chat_template else "plain"
        if text_format == "chat" and not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template. Set its `format` to `plain`.")
        self.tokenizer = tokenizer
        self.format: TextFormat = text_format
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted(token for token in {*added, *tokenizer.all_special_tokens} if len(token) > 1)
        self._special_tokens = re.compile("|".join(map(re.escape, special)) or _MATCHES_NOTHING)
        self.template = ChatTemplate(
            tokenizer, template_options or {}, self._escape_special_tokens, fold_system=fold_system
        )
        self.texts_cut = 0  # how many times `answers` has had to shorten one

    def shortened(self, prompt: Prompt, limit: int | None) -> Prompt:
        """The prompt without the old turns that take it past `limit` tokens. See `without_old_turns`."""
        if limit is None:
            return prompt
        return without_old_turns(prompt, lambda candidate: self._length(candidate, None) <= limit)

    def prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        """For each prompt, the tokens after which a response starts."""
        return self._tokenize([self._segments(prompt, None) for prompt in prompts])

    def answers(self, prompts: Sequence[Prompt], responses: Sequence[str], limit: int | None = None) -> list[Tokens]:
        """The tokens of each prompt with its response. Only with a `limit` is anything cut."""
        pairs = list(zip(prompts, responses, strict=True))
        encoded = self._tokenize([self._segments(prompt, response) for prompt, response in pairs])
        for index, (prompt, response) in enumerate(pairs):
            if limit is not None and len(encoded[index]) > limit:
                encoded[index] = self._cut(prompt, response, limit)
        return encoded

    def _cut(self, prompt: Prompt, response: str, limit: int) -> Tokens:
        """The tokens of a prompt with its response, cut to `limit`.

        Old turns go first, and then the response's end. The system message and the last turn lose their middles only
        if they would leave the response less than half of the room.
        """
        self.texts_cut += 1
        overhead = self._length(without_middles(without_old_turns(prompt, lambda _: False), lambda _: False), "")
        if overhead >= limit:
            raise InputError(f"The text format alone takes {overhead} tokens. Raise `max_length` above that.")

        def fits_whole(candidate: Prompt) -> bool:
            return self._length(candidate, response) <= limit

        def leaves_room(candidate: Prompt) -> bool:
            return fits_whole(candidate) or self._length(candidate, "") <= (overhead + limit) // 2

        shortened = without_middles(without_old_turns(prompt, fits_whole), leaves_room)
        kept = largest_fitting(len(response), lambda count: self._length(shortened, response[:count]) <= limit)
        return self._encode(shortened, response[:kept])

    def response(self, prompt: Prompt, response: str) -> Tokens:
        """The tokens by which a policy would give this response, with any that its template closes a turn with."""
        prompt_tokens = self._encode(prompt, None)
        if self.format == "chat":
            text = self.template.target(prompt, response)
            (all_tokens,) = self._tokenize([(self.template.prompt(prompt) + text,)])
        else:
            text = self._escape_special_tokens(response)
            if self.format == "plain" and not isinstance(prompt, str):
                text = " " + text  # it follows "Assistant:"
            all_tokens = self._encode(prompt, response)
        if all_tokens[: len(prompt_tokens)] == prompt_tokens:
            return all_tokens[len(prompt_tokens) :]
        # A token spans the join, which a policy that has already read its prompt could not produce.
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        """The tokens' text, without special tokens."""
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def continuation(self, prompt: Tokens, response: Sequence[int]) -> str:
        """The text of a response to `prompt`. Some tokenizers drop a leading space unless they see what came before."""
        if self.format == "chat":
            shown = [token for token in response if token not in self._control_tokens]
            return self.template.reply_text(self._decode_all(prompt[-PROMPT_END_TOKENS:]), self._decode_all(shown))
        prompt_end = self.decode(prompt[-4:])
        with_response = self.decode([*prompt[-4:], *response])
        if with_response.startswith(prompt_end):
            return with_response[len(prompt_end) :]
        return self.decode(response)

    def carried_on(self, earlier: Tokens, rendered: Tokens) -> Tokens:
        """A conversation's `rendered` tokens, with its start in the very tokens that the policy read and wrote.

        One text has many tokenisations, and `earlier` has the sampled one. If the template has changed that text, as
        by dropping old reasoning, `rendered` is what a served model would read, and stays as it is.
        """
        if rendered[: len(earlier)] == earlier:
            return rendered
        # `earlier` ends with a stop token, where any two tokenisations meet.
        ends = [index + 1 for index, token in enumerate(rendered) if token == earlier[-1]]
        for end in ends[earlier.count(earlier[-1]) - 1 :][:1]:
            if self._decode_all(rendered[:end]) == self._decode_all(earlier):
                return earlier + rendered[end:]
        return rendered

    def _decode_all(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def _control_tokens(self) -> set[int]:
        """The special tokens that are left out of a reply's text: all but those that mark reasoning or a tool call."""
        markers = self.template.markers
        kept_text = f"{markers.opening} {markers.closing} {markers.after} {TOOL_CALL_MARKERS}"
        added = self.tokenizer.added_tokens_decoder
        special = {token for token in added if added[token].special} | set(self.tokenizer.all_special_ids)
        return {token for token in special if self.tokenizer.convert_ids_to_tokens(token) not in kept_text}

    def token_types(self, tokens: Tokens) -> list[int]:
        """The segment, 0 or 1, that each token is in, for BERT's family."""
        separator = self.tokenizer.sep_token_id
        first_length = len(tokens)
        if self.format == "pair" and separator in tokens:
            first_length = tokens.index(separator) + 1
        return [0] * first_length + [1] * (len(tokens) - first_length)

    def _encode(self, prompt: Prompt, response: str | None) -> Tokens:
        """All the tokens, however many. With no response, they end where one would start."""
        return self._tokenize([self._segments(prompt, response)])[0]

    def _length(self, prompt: Prompt, response: str | None) -> int:
        return len(self._encode(prompt, response))

    def _segments(self, prompt: Prompt, response: str | None) -> Segments:
        """Write the prompt and the response in this encoder's format."""
        if self.format == "chat":
            return (self.template.prompt(prompt) if response is None else self.template.answered(prompt, response),)
        response_text = self._escape_special_tokens(response or "")
        if self.format == "response":
            return (response_text,)
        prompt_text = self._as_plain_text(prompt)
        if self.format == "pair":
            return prompt_text, response_text or " "
        if not isinstance(prompt, str):
            prompt_text += "\n\nAssistant:"
            if response_text:
                response_text = " " + response_text.removeprefix(" ")
        return (prompt_text + response_text,)

    def _as_plain_text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return self._escape_special_tokens(prompt)
        turns = [f"{message.role.capitalize()}: {self._escape_special_tokens(message.content)}" for message in prompt]
        return "\n\n".join(turns)

    def _tokenize(self, inputs: Sequence[Segments]) -> list[Tokens]:
        """Tokenize the inputs in one call. A model cannot read nothing, so an empty text becomes BOS, or else EOS."""
        if not inputs:
            return []
        columns = [list(column) for column in zip(*inputs, strict=True)]  # the first texts, and any second ones
        add_special_tokens = self.format != "chat"  # a template writes its own BOS
        encoded = self.tokenizer(*columns, add_special_tokens=add_special_tokens, verbose=False)
        placeholder = self.tokenizer.bos_token_id
        if placeholder is None:
            placeholder = self.tokenizer.eos_token_id or 0
        return [tuple(tokens) or (placeholder,) for tokens in encoded["input_ids"]]

    def _escape_special_tokens(self, text: str) -> str:
        """Break up spelled-out control tokens with a zero-width space, so that text cannot forge a turn."""
        return self._special_tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
