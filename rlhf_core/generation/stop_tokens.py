"""Working out which tokens end a model's answer."""

from collections.abc import Sequence
from typing import Any

from rlhf_core.errors import InputError
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.encoding import Encoder


def end_tokens(model: Any, encoder: Encoder) -> set[int]:
    """The model's end-of-text and end-of-turn tokens. Its tokenizer and its configs may each name others."""
    tokens: set[int] = set()
    for source in (encoder.tokenizer, model.config, model.config.get_text_config(), model.generation_config):
        named = getattr(source, "eos_token_id", None)
        if isinstance(named, int):
            tokens.add(named)
        elif named is not None:
            tokens.update(named)
    if encoder.format == "chat":
        # Some models, such as Gemma 2, name their end of turn only in the template.
        added = encoder.tokenizer.added_tokens_decoder
        tokens.update(token for token in _last_tokens_of_a_turn(encoder) if token in added and added[token].special)
    return tokens


def closing_token(encoder: Encoder, ends: set[int]) -> int:
    """Which of the end tokens `ends` to close a written answer with: the template's, else the tokenizer's EOS."""
    for token in (*_last_tokens_of_a_turn(encoder), encoder.tokenizer.eos_token_id):
        if token in ends:
            return token
    return min(ends)


def _last_tokens_of_a_turn(encoder: Encoder) -> Tokens:
    """The last two tokens of an encoded answer, since a template may write a newline after its end of turn."""
    return encoder.answers(["Hello"], ["Hi"])[0][-2:]


def tokens_containing(tokenizer: Any, texts: Sequence[str]) -> set[int]:
    """All tokens whose text contains one of `texts`, the recipe's `policy.stop_after`."""
    if not texts:
        return set()
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
    tokens: set[int] = set()
    for text in texts:
        matching = {token for token, piece in enumerate(pieces) if text in piece}
        if not matching:
            raise InputError(f"No single token contains {text!r}. Shorten it in `policy.stop_after`.")
        tokens |= matching
    return tokens


def forget_stop_after(model: Any, tokenizer: Any, stop_after: Sequence[str]) -> None:
    """A saved policy lists its `stop_after` tokens among its end tokens. Take them out again, since they are text."""
    listed = model.generation_config.eos_token_id
    if stop_after and isinstance(listed, list):
        text_tokens = tokens_containing(tokenizer, stop_after)
        model.generation_config.eos_token_id = [token for token in listed if token not in text_tokens] or None
