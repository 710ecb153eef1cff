"""MLflow's `champion` alias, which follows the ledger."""

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from rlhf_core.errors import InputError
from rlhf_core.reports.page import escape_markdown
from rlhf_pipeline.artifacts.store.connection import MISSING, connect
from rlhf_pipeline.artifacts.store.lease import while_leased
from rlhf_pipeline.artifacts.store.loading_code import loading_code
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.store.workspace import Workspace

ALIAS = "champion"
LONGEST_DESCRIPTION = 5000  # characters, in PostgreSQL and MySQL


def aliased_policy(workspace: Workspace, name: str) -> str | None:
    """Return the reference of the policy that has the alias, if one has."""
    try:
        number = connect(workspace).get_registered_model(f"{name}.policy").aliases.get(ALIAS)
    except MlflowException as error:
        if error.error_code != MISSING:
            raise
        return None
    return str(Reference(name, "policy", int(number))) if number else None


def move_alias(workspace: Workspace, champion: str, explanation: str) -> None:
    """Give the alias to a policy, and describe its registered model with the explanation and the loading code."""
    ref = Reference.parse(champion)
    model = f"{ref.name}.policy"
    code = loading_code(workspace, f"models:/{model}@{ALIAS}", "policy")
    standing = f"The champion is version {ref.number}. {escape_markdown(explanation)}"
    description = f"{standing[: LONGEST_DESCRIPTION - len(code) - 2]}\n\n{code}"

    def write(client: MlflowClient) -> None:
        client.set_registered_model_alias(model, ALIAS, str(ref.number))
        client.update_registered_model(model, description)

    try:
        while_leased(workspace, ref.name, write)
    except MlflowException as error:
        if error.error_code != MISSING:
            raise
        raise deleted_champion(champion) from None


def deleted_champion(champion: str) -> InputError:
    """Return the error for a champion whose version is gone."""
    name = Reference.parse(champion).name
    return InputError(
        f"The champion, {champion}, is deleted in MLflow. Choose another with `rlhf promote {name}/policy:NUMBER`."
    )
