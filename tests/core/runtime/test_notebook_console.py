"""Messages and progress, in a real Jupyter kernel."""

import nbclient
import nbformat

CELL = """
from rlhf_core.runtime.console import ConsoleReporter, say

reporter = ConsoleReporter()
say("Reading [votes]")
reporter.say("Training")
for step in range(2000):
    reporter.progress("reward", step, 2000)
reporter.progress("reward", 2000, 2000)
reporter.say("Trained")
reporter.progress("policy", 1, 4, "a <b> c")
"""


def test_a_notebook_gets_plain_messages_and_a_bar_that_updates_in_place():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=120).execute()
    outputs = notebook.cells[0].outputs
    printed = [output for output in outputs if output.output_type == "stream" and output.name == "stdout"]
    assert "".join(output.text for output in printed) == "Reading [votes]\nTraining\nTrained\n"
    finished, running = (output.data for output in outputs if output.output_type == "display_data")
    assert finished == {"text/plain": ""}
    assert running["text/html"] == 'policy <progress value="1" max="4"></progress> 1/4  a &lt;b&gt; c'
