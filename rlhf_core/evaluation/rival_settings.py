"""The settings of a rival: something that is in use today, and that a policy can be set against."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, ValidationInfo

from rlhf_core.data.settings import PromptSettings
from rlhf_core.judges.llm_settings import LanguageModel
from rlhf_core.settings import Location, Section

_SYSTEM = "It answers under this system prompt, in place of any that a prompt has."


class HostedRival(LanguageModel):
    """A model behind an OpenAI-compatible API."""

    base_url: str = Field(description="It is asked at this OpenAI-compatible API, as `https://HOST/v1`.")
    system: str | None = Field(None, description=_SYSTEM)

    role: ClassVar[str] = "rival"
    keeps_cut_replies: ClassVar[bool] = True  # its users get those too, and a policy's are judged as they stand


class LocalRival(Section):
    """A model that runs here, decoded as its own files say."""

    model: Location = Field(description="It is this Hub id, folder or reference.")
    system: str | None = Field(None, description=_SYSTEM)


class StoredRival(Section):
    """Answers that were written elsewhere."""

    answers: Location = Field(description="This file has prompts and their answers, in a form that `sft` would take.")
    columns: dict[str, str | tuple[str, ...]] = Field({}, description="This maps `prompt` and `response` to columns.")

    @property
    def source(self) -> PromptSettings:
        return PromptSettings(source=self.answers, columns=self.columns)


AnyRival = HostedRival | LocalRival | StoredRival


def _pick(value: Any, info: ValidationInfo) -> Any:
    """Choose the kind by its keys. A plain union would report the errors of every member."""
    if isinstance(value, Section):
        return value
    if not isinstance(value, dict) or not {"answers", "model", "base_url"} & value.keys():
        raise ValueError("a rival is `{base_url, model}`, `{model, system}` or `{answers: FILE}`.")
    kind = StoredRival if "answers" in value else HostedRival if "base_url" in value else LocalRival
    return kind.model_validate(value, context=info.context)


Rival = Annotated[AnyRival, BeforeValidator(_pick)]
