"""The `prompts`, `preferences` and `split` sections of a recipe."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf_core.data.records import VoterKind
from rlhf_core.settings import Location, Section, Share

# The parts of a vote to which a user may map a column.
ROLES = (
    *("prompt", "system", "chosen", "rejected", "response_a", "response_b", "winner", "response", "score"),
    *("ranked", "responses", "ranks", "order", "scores", "annotator", "strength", "criterion", "reason", "turn"),
    *("input", "context", "tools", "thumb", "edited", "pair_winners", "model"),
)
PROMPT_ROLES = ("prompt", "system", "input", "context", "tools", "response", "edited")
MULTI_COLUMN_ROLES = ("winner", "prompt")
DroppedRows = Literal["keep", "delete"]


class Source(Section):
    """Where rows come from, and how to open it."""

    source: Location = Field(description="A file, a folder of files, or a Hub data set.")
    encoding: str | None = Field(None, description="Of a text file. Default: found from its bytes.")
    sheet: str | None = Field(None, description="Of a workbook. Default: the one with known columns.")
    subset: str | None = Field(None, description="The configuration of a Hub data set.")
    split: str = Field("train", description="The split of a Hub data set.")
    data_dir: str | None = Field(None, description="The folder of a Hub data set to read.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"'{name}' is not a text encoding. Try one such as cp1252 or gb18030.") from None
        return name


class PromptSettings(Source):
    """A source of prompts or of text."""

    column: str | None = Field(None, description="The column with the prompts or text. Default: found by its name.")
    columns: dict[str, str | tuple[str, ...]] = Field(
        {}, description=f"For each role, its column. The roles are {', '.join(PROMPT_ROLES)}."
    )

    @model_validator(mode="after")
    def _known_roles(self) -> Self:
        for role in self.columns:
            if role not in PROMPT_ROLES:
                raise ValueError(f"'{role}' is not a role here. The roles are {', '.join(PROMPT_ROLES)}.")
        if self.column and "prompt" in self.columns:
            raise ValueError("`column` and `columns.prompt` both name the prompt. Remove one.")
        return self


class PreferenceSource(Source):
    """A source of votes, with what its columns and values mean where their names do not say."""

    columns: dict[str, str | tuple[str, ...]] = Field({}, description="For each role, its column. See [Data](data.md).")
    winner_values: dict[str, Literal["a", "b", "tie"]] = Field({}, description="What each value of `winner` means.")
    voters: VoterKind = Field("unknown", description="Who gave the votes.")
    criterion: str | None = Field(None, min_length=1, description="What they judged, for votes that do not say.")
    good_from: float | None = Field(None, description="The score from which an answer is good. Each is then a rating.")
    prompt: str | None = Field(None, min_length=1, description="For rows that have none.")
    answers: Location | None = Field(None, description="A second file, with what was voted on.")
    join: str | None = Field(None, description="The id in both files, or `IN_VOTES=IN_ANSWERS`. Default: found.")

    @model_validator(mode="after")
    def _something_to_join(self) -> Self:
        if self.join and not self.answers:
            raise ValueError("`join` names the id of a second file. Give that file as `answers`.")
        return self

    @field_validator("columns")
    @classmethod
    def _known_roles(cls, columns: dict[str, str | tuple[str, ...]]) -> dict[str, str | tuple[str, ...]]:
        for role, names in columns.items():
            if role not in ROLES:
                raise ValueError(f"'{role}' is not a role. The roles are {', '.join(ROLES)}.")
            if role not in MULTI_COLUMN_ROLES and not isinstance(names, str):
                raise ValueError(f"'{role}' takes one column. Only `winner` and `prompt` take several.")
        return columns

    @property
    def options(self) -> dict[str, Any]:
        """The keys, apart from `source`, that differ from their defaults. They decide how the source's bytes read."""
        option_names = set(PreferenceSource.model_fields) - {"source"}
        return self.model_dump(mode="json", include=option_names, exclude_defaults=True)


def with_bare_paths(sources: Any) -> Any:
    """Return a recipe's list of sources with each bare path written out as `{"source": path}`."""
    if not isinstance(sources, list):
        return sources  # pydantic checks it
    return [{"source": source} if isinstance(source, str) else source for source in sources]


class Exclusions(Section):
    """`preferences.exclude`: whose votes are withdrawn, from the next round on. Names ignore case."""

    annotators: tuple[str, ...] = Field((), description="People or models, by the name on their votes.")
    sources: tuple[str, ...] = Field((), description="Files, by their name or the end of their path.")


class PreferenceSettings(Section):
    """The sources of the votes that a recipe starts with."""

    sources: tuple[PreferenceSource, ...] = Field((), description="Each is a path or reference, or has these keys.")
    exclude: Exclusions = Exclusions()
    dropped_rows: dict[str, DroppedRows] = Field(
        {}, description="By a file's name, what becomes of the votes in [rows that it loses](data.md#changing-a-file)."
    )

    @field_validator("sources", mode="before")
    @classmethod
    def _bare_paths(cls, sources: Any) -> Any:
        return with_bare_paths(sources)


class SplitSettings(Section):
    """How prompts are divided between training and the sets that measure."""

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
