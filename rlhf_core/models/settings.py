"""The `policy` and `storage` sections of a recipe, and how a model reads text."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from rlhf_core.settings import Location, Section, is_none

PolicyFormat = Literal["auto", "chat", "plain"]
TextFormat = Literal["auto", "chat", "plain", "pair", "response"]
StoredType = Literal["base", "fp32"]
StopText = Annotated[str, Field(min_length=1)]
USUAL_ANSWER_TOKENS = 256  # stands in for a cap that is not given, until the policy's answers have been measured


class Serving(Section):
    """How the model will be run, and so how it is tested. The defaults are in its `generation_config.json`."""

    temperature: float | None = Field(
        None, ge=0, description="Answers are sampled at this. 0 is greedy, as a model that sets no `do_sample` is."
    )
    top_p: float | None = Field(None, gt=0, le=1, description="Sampling keeps the likeliest tokens, up to this sum.")
    top_k: int | None = Field(
        None, ge=0, description="Sampling keeps this many tokens; 0 is all. If the model sets none, it is 50."
    )
    repetition_penalty: float | None = Field(None, gt=0, description="Above 1, tokens already seen are less likely.")
    max_new_tokens: int | None = Field(
        None, gt=0, description="An answer is given up here: by default, well past where the original's answers end."
    )


class PolicySettings(Section):
    """The model that training starts from, and how it reads prompts."""

    model: Location = Field(description="Training starts from this Hub id, folder or reference.")
    format: PolicyFormat = Field("auto", description="`chat` uses the chat template; `auto` does if there is one.")
    max_prompt_tokens: int | None = Field(
        None, gt=0, description="Longer prompts lose old turns, but never the system message or the last turn."
    )
    stop_after: tuple[StopText, ...] = Field((), description="A token that contains one of these ends the answer.")
    revision: str | None = Field(None, exclude=True, description="A Hub model is taken at this branch, tag or commit.")
    chat_template_kwargs: dict[str, JsonValue] = Field(
        {}, description="The chat template gets these options, such as `enable_thinking`."
    )
    fold_system: bool = Field(False, description="A template with no system turn gets that in the first user turn.")
    system: str | None = Field(
        None,
        exclude_if=is_none,
        description="Prompts that have no system prompt get this, also in the export. By default the template decides.",
    )
    serving: Serving = Serving()

    @model_validator(mode="before")
    @classmethod
    def _join_revision(cls, values: Any) -> Any:
        """`revision` is another way to write `model: ID@REVISION`, which works for every model of a recipe."""
        if not isinstance(values, dict) or not values.get("revision") or not isinstance(values.get("model"), str):
            return values
        suffix = f"@{values['revision']}"
        return values | {"model": values["model"].removesuffix(suffix) + suffix}


class Lora(Section):
    """Low-rank adapters, which are trained in place of the whole model."""

    rank: int = Field(16, gt=0, description="Each adapter has this rank.")
    alpha: int = Field(32, gt=0, description="An adapter's output is scaled by `alpha` / `rank`.")
    targets: tuple[str, ...] = Field(
        (), description="These layers get adapters, such as `q_proj`. By default every projection in a block does."
    )
    experts: bool = Field(False, description="Each expert of a mixture gets adapters too.")
    quantize: Literal["nf4"] | None = Field(
        None, description="The frozen weights take four bits (QLoRA). This needs the `qlora` extra."
    )


def is_quantised(lora: Lora | None) -> bool:
    return lora is not None and lora.quantize is not None


class StorageSettings(Section):
    """How trained models are stored, and for how long."""

    dtype: StoredType = Field("base", description="Weights are stored in their base model's type, or in `fp32`.")
    keep_candidates: int | None = Field(
        None, ge=0, description="`rlhf gc` keeps the weights of the newest so many unpromoted policies, or else of all."
    )


class Sampling(Section):
    """All that decides how a policy answers. It is stored with the policy.

    Training and collection sample at `temperature`, up to `max_new_tokens`. Tests and users get answers by `serving`.
    """

    format: PolicyFormat = "auto"
    max_prompt_tokens: int | None = None
    stop_after: tuple[str, ...] = ()
    chat_template_kwargs: dict[str, JsonValue] = Field({})
    fold_system: bool = False
    system: str | None = Field(None, exclude_if=is_none)  # "" takes away one that an earlier round put in the template
    max_new_tokens: int = Field(USUAL_ANSWER_TOKENS, gt=0)
    temperature: float = Field(1.0, gt=0)
    serving: Serving = Serving()
