"""What Prefect's and MLflow's pages must show, on the servers of `rlhf up` and on a team's alike."""

import os
import subprocess
import sys

from tests.browser import take_picture
from tests.servers import eventually

VIEW = "?workflowType=machine_learning"
# Run after the code that the champion's page shows.
MORE_USES = """
import pandas as pd
assert model.predict(pd.DataFrame(["Your prompt"])) == model.predict(["Your prompt"])
print(open(mlflow.pyfunc.get_model_dependencies("models:/NAME.policy@champion")).read())
"""


def visit(browser, url, *texts, picture=None):
    """Wait until the page shows all these texts, and return all that it shows."""
    if url:
        browser.get(url)

    def shown():
        return browser.execute_script("return document.body.innerText")

    try:
        eventually(lambda: (page := shown()) and all(text in page for text in texts), 90)
    except AssertionError:
        raise AssertionError(f"{texts} are not all in: {shown()}") from None
    if picture:
        take_picture(browser, picture)
    return shown()


def check_champions_pages(browser, site, champion, folder, environment):
    """Its logged model is registered, and the code on its page runs in a new process with only this environment."""
    name, number = champion.ref.partition("/")[0], champion.ref.rpartition(":")[2]
    visit(browser, f"{site}/#/models/{name}.policy{VIEW}", f"The champion is version {number}", "load_model")
    code = browser.execute_script("return document.querySelector('pre').innerText")
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "PREFECT_", "RLHF_"))}
    environment = clean | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""} | environment
    command = [sys.executable, "-c", code + MORE_USES.replace("NAME", name)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("['") and "transformers==" in done.stdout and "mismatch" not in done.stderr

    page = f"{site}/#/experiments/1/models/{champion.files.model_id}{VIEW}"
    assert "Not registered" not in visit(browser, page, f"{name}.policy", f"v{number}", "load_model")
