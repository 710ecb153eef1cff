"""The users who have been erased, by their pseudonyms. They are kept out of whatever is read later."""

from mlflow.exceptions import MlflowException

from rlhf_pipeline.artifacts.store.connection import MISSING, connect, ensure_registered, is_empty
from rlhf_pipeline.artifacts.store.workspace import Workspace

MODEL = "erased.users"  # a registered model with a tag for each, so that all who share the store know them


def erased_users(workspace: Workspace) -> frozenset[str]:
    if is_empty(workspace):
        return frozenset()
    try:
        return frozenset(connect(workspace).get_registered_model(MODEL).tags)
    except MlflowException as error:
        if error.error_code != MISSING:
            raise
        return frozenset()


def note_erased(workspace: Workspace, pseudonym: str) -> None:
    client = connect(workspace)
    ensure_registered(client, MODEL)
    client.set_registered_model_tag(MODEL, pseudonym, "erased")
