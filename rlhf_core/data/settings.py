"""The `prompts`, `preferences` and `split` sections of a recipe."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from rlhf_core.data.records import VoterKind
from rlhf_core.settings import Location, Section, Share, is_none

# The parts of a vote to which a user may map a column.
ROLES = (
    *("prompt", "system", "chosen", "rejected", "response_a", "response_b", "winner", "response", "score"),
    *("ranked", "responses", "ranks", "order", "scores", "annotator", "strength", "criterion", "reason", "turn"),
    *("input", "context", "tools", "thumb", "edited", "pair_winners", "model"),
)
PROMPT_ROLES = ("prompt", "system", "input", "context", "tools", "response", "edited")
MULTI_COLUMN_ROLES = ("winner", "prompt")
DroppedRows = Literal["keep", "delete"]
MLFLOW = "mlflow:"  # a source that starts so names an MLflow experiment
Value = str | bool | int | float | None


class Source(Section):
    """Where rows come from, and how to open it."""

    source: Location = Field(description="The rows come from this file, folder, Hub data set or `mlflow:EXPERIMENT`.")
    encoding: str | None = Field(None, description="Text is decoded with this. By default its bytes decide.")
    sheet: str | None = Field(None, description="This sheet of a workbook is read, or else the one with known columns.")
    subset: str | None = Field(None, description="This configuration of a Hub data set is read.")
    split: str = Field("train", description="This split of a Hub data set is read.")
    data_dir: str | None = Field(None, description="Only this folder of a Hub data set is read.")

    where: dict[str, Value | tuple[Value, ...]] | None = Field(
        None, exclude_if=is_none, description="Only rows with this value, or one of these, in each column are kept."
    )
    redact: bool | None = Field(
        None, exclude_if=is_none, description="Personal details get stand-ins. By default they do in production logs."
    )
    feedback: str | None = Field(
        None, exclude_if=is_none, description="A log's feedback of this name is used. By default it is people's."
    )
    tracking_uri: str | None = Field(
        None, exclude_if=is_none, description="An `mlflow:` source is on this server, or else in the workspace's store."
    )
    _erased: frozenset[str] = PrivateAttr(frozenset())
    _copy: Path | None = PrivateAttr(None)

    @property
    def experiment(self) -> str | None:
        """The MLflow experiment that it names, if it names one."""
        return self.source.removeprefix(MLFLOW) if self.source.startswith(MLFLOW) else None

    @property
    def erased(self) -> frozenset[str]:
        """The pseudonyms of the users whose rows are left out."""
        return self._erased

    @property
    def traces_file(self) -> Path | None:
        """Where the traces of its experiment have been copied to."""
        return self._copy

    def in_workspace(self, erased: frozenset[str], traces_file: Path | None = None) -> Self:
        """Return the source with what only a workspace knows of it."""
        source = self.model_copy()
        source._erased = erased
        source._copy = traces_file
        return source

    @model_validator(mode="after")
    def _server_of_an_experiment(self) -> Self:
        if self.experiment == "" or (self.tracking_uri and self.experiment is None):
            raise ValueError("a source in MLflow is written `mlflow:EXPERIMENT`, and only it takes a `tracking_uri`.")
        return self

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

    column: str | None = Field(None, description="This column holds the prompts. By default its name shows it.")
    columns: dict[str, str | tuple[str, ...]] = Field(
        {}, description=f"This maps roles to columns. The roles are {', '.join(PROMPT_ROLES)}."
    )
    good_from: float | None = Field(
        None, exclude_if=is_none, description="A log's replies are demonstrations from this score up."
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

    columns: dict[str, str | tuple[str, ...]] = Field(
        {}, description="This maps each [role](data.md) to the column that has it."
    )
    winner_values: dict[str, Literal["a", "b", "tie"]] = Field(
        {}, description="This says what each value of `winner` means."
    )
    voters: VoterKind = Field("unknown", description="This says who gave the votes.")
    criterion: str | None = Field(None, min_length=1, description="Votes that name no criterion are on this one.")
    good_from: float | None = Field(None, description="An answer is rated good from this score up, and else bad.")
    prompt: str | None = Field(None, min_length=1, description="Rows that have no prompt get this one.")
    answers: Location | None = Field(None, description="This second file holds the answers that were voted on.")
    join: str | None = Field(None, description="Both files have this id, or `IN_VOTES=IN_ANSWERS`. Else it is found.")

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

    annotators: tuple[str, ...] = Field((), description="The votes that bear one of these names are withdrawn.")
    sources: tuple[str, ...] = Field((), description="These files' votes are withdrawn. The end of a path will do.")


class PreferenceSettings(Section):
    """The sources of the votes that a recipe starts with."""

    sources: tuple[PreferenceSource, ...] = Field((), description="Votes are read from these files or references.")
    exclude: Exclusions = Exclusions()
    dropped_rows: dict[str, DroppedRows] = Field(
        {}, description="By a file's name, this decides on the votes in [rows that it loses](data.md#changing-a-file)."
    )

    @field_validator("sources", mode="before")
    @classmethod
    def _bare_paths(cls, sources: Any) -> Any:
        return with_bare_paths(sources)


class SplitSettings(Section):
    """How prompts are divided between training and the sets that measure."""

    heldout: Share = Field(0.1, description="Reward models are measured on this share of the prompts.")
    validation: Share = Field(0.1, description="Gold picks the best checkpoint on this share of the prompts.")
    test: Share = Field(0.15, description="Gold decides the promotion on this share of the prompts.")
    judge: Share = Field(0.4, description="A `holdout` judge takes this share of the training prompts.")
    by: str | None = Field(None, description="Rows with equal values in this column stay on one side.")
    similarity: float = Field(0.8, ge=0.5, le=1, description="Prompts that overlap this much are near-duplicates.")

    @model_validator(mode="after")
    def _leave_training_prompts(self) -> Self:
        if self.heldout + self.validation + self.test >= 1:
            raise ValueError("heldout, validation and test leave nothing to train on. Make them add up to less than 1.")
        return self
