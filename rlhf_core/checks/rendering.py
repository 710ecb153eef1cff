"""Writing every prompt out once, before any training, to find those that the policy would refuse."""

from collections import Counter
from collections.abc import Sequence

from rlhf_core.data.records import Prompt, as_messages
from rlhf_core.data.tools import TOOLS_ROLE
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import encoder_for
from rlhf_core.models.chat_template import ChatTemplate, TemplateRefusal
from rlhf_core.models.storage.loading import load_tokenizer
from rlhf_core.rounds.setup import Setup
from rlhf_core.runtime.console import say


def check_rendering(setup: Setup, policy: str, prompts: Sequence[Prompt]) -> None:
    """Raise InputError if the policy's chat template refuses a prompt. Report the turns that it drops."""
    sampling = setup.recipe.sampling
    source = setup.catalog.resolve(policy)
    tokenizer = load_tokenizer(source)
    if setup.recipe.sft and not tokenizer.chat_template:  # fine-tuning will give it one
        sampling = sampling.model_copy(update={"system": None})
    encoder = encoder_for(tokenizer, sampling)
    unread = encoder.template.unread_options() if encoder.format == "chat" else sampling.chat_template_kwargs
    for option in unread:
        say(f"Warning: no chat template reads `policy.chat_template_kwargs.{option}`.")
    for option, value in sampling.chat_template_kwargs.items():
        if isinstance(value, str) and value.lower() in ("true", "false"):
            raise InputError(f"`policy.chat_template_kwargs.{option}` is text. Write {value.lower()} with no quotes.")

    if encoder.format == "chat":
        _require_accepted(encoder.template, prompts)
        _report_dropped_turns(encoder.template, prompts)


def _require_accepted(template: ChatTemplate, prompts: Sequence[Prompt]) -> None:
    """Raise InputError, with their count, if the template refuses some prompts."""
    try:
        for prompt in prompts:
            template.prompt(prompt)
    except TemplateRefusal as refusal:
        refused = sum(_is_refused(template, prompt) for prompt in prompts)
        raise InputError(f"{refused:,} of {len(prompts):,} prompts cannot be used. {refusal}") from None


def _is_refused(template: ChatTemplate, prompt: Prompt) -> bool:
    try:
        template.prompt(prompt)
    except TemplateRefusal:
        return True
    return False


def _report_dropped_turns(template: ChatTemplate, prompts: Sequence[Prompt]) -> None:
    """Warn of each role that the template leaves out. Tools need no check: what it cannot take is written as text."""
    role_orders = Counter(tuple(message.role for message in as_messages(prompt)) for prompt in prompts)
    prompts_by_role: Counter[str] = Counter()
    for roles, count in role_orders.items():
        try:
            dropped = template.dropped_roles(tuple(role for role in roles if role not in (TOOLS_ROLE, "tool")))
        except TemplateRefusal:  # the made-up turns lack something that the real ones have
            continue
        prompts_by_role.update(dict.fromkeys(dropped, count))
    for role, count in prompts_by_role.items():
        remedy = "Set `policy.fold_system: true` to keep it." if role == "system" else "Give it a role that it knows."
        say(f"Warning: the chat template drops a '{role}' turn from {count:,} prompt(s). {remedy}")
