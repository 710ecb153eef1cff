"""What the labelling page and the lead's view may send to the server."""

from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

Id = Annotated[int, Field(gt=0, lt=2**62)]


class Labeller(BaseModel):
    """The body of a request that says only who is labelling."""

    labeller: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]


class ItemChoice(Labeller):
    """The body of a request to go back to an item."""

    item: Id


class Skip(ItemChoice):
    """The body of a skip. It says what the page showed, which may be out of date."""

    rubric_id: Id | None = None
    replaces: Id | None = Field(None, description="The person's earlier mark on the item.")


class Ballot(Skip):
    """The body of a vote."""

    ranks: list[Annotated[int, Field(ge=0, le=9)]] = Field(description="Each shown answer's place; lower is better.")
    strength: int | None = Field(None, ge=1, le=3)
    reason: str = Field("", max_length=10_000)


class LeadRequest(BaseModel):
    """The body of a lead's request about one recipe."""

    name: str = Field(max_length=80)


class Exclusion(LeadRequest, Labeller):
    excluded: bool


class Rewording(LeadRequest):
    old: Id
    new: Id
    kept: bool


class Release(LeadRequest):
    round: Id
    released: bool
