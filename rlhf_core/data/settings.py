"""The `prompts`, `preferences` and `split` sections of a recipe."""

from typing import Self

from pydantic import Field, model_validator

from rlhf_core.settings import Location, Section, Share


class PromptSettings(Section):
    source: Location = Field(description="A file, or a Hub data set.")
    column: str | None = Field(None, description="The column with the prompts. Default: found by its name.")
    subset: str | None = Field(None, description="The configuration of a Hub data set.")
    split: str = Field("train", description="The split of a Hub data set.")


class PreferenceSettings(Section):
    sources: tuple[Location, ...] = Field((), description="Files, or references to stored preferences.")


class SplitSettings(Section):
    heldout: Share = Field(0.1, description="Share of prompts on which reward models are measured.")
    validation: Share = Field(0.1, description="Share on which gold picks the best checkpoint.")
    test: Share = Field(0.15, description="Share on which gold decides promotion.")
    judge: Share = Field(0.4, description="Share of the training prompts that a `holdout` judge takes.")
    by: str | None = Field(None, description="A column whose equal values stay on one side.")
    similarity: float = Field(0.8, ge=0.5, le=1, description="Overlap from which prompts are near-duplicates.")

    @model_validator(mode="after")
    def _leave_training_prompts(self) -> Self:
        if self.heldout + self.validation + self.test >= 1:
            raise ValueError("heldout, validation and test leave nothing to train on. Make them add up to less than 1.")
        return self
