"""The `policy` section of a recipe, and how a model reads text."""

from typing import Annotated, Literal

from pydantic import Field

from rlhf_core.settings import Location, Section

PolicyFormat = Literal["auto", "chat", "plain"]
TextFormat = Literal["auto", "chat", "plain", "pair", "response"]
StopText = Annotated[str, Field(min_length=1)]


class PolicySettings(Section):
    """The model that training starts from, and how it reads prompts."""

    model: Location = Field(description="A Hub id, a folder or a reference.")
    format: PolicyFormat = Field("auto", description="`chat` uses the chat template; `auto` does if there is one.")
    max_prompt_tokens: int = Field(512, gt=0, description="Longer prompts lose their oldest turns.")
    stop_after: tuple[StopText, ...] = Field((), description="A token that contains one of these ends the answer.")


class Lora(Section):
    """Low-rank adapters, which are trained in place of the whole model."""

    rank: int = Field(16, gt=0, description="Of each adapter.")
    alpha: int = Field(32, gt=0, description="An adapter's output is scaled by `alpha` / `rank`.")
    targets: tuple[str, ...] = Field((), description="Layers, such as `q_proj`. Default: every projection in a block.")


class Sampling(Section):
    """All that decides how a policy answers. It is stored with the policy."""

    format: PolicyFormat = "auto"
    max_prompt_tokens: int = 512
    stop_after: tuple[str, ...] = ()
    max_new_tokens: int = Field(256, gt=0)
    temperature: float = Field(1.0, gt=0)
