"""Which judges have been checked against people. The run that measured one says so in its tags."""

import json
from dataclasses import asdict

from rlhf_core.evaluation.authority import FEWEST_VOTES
from rlhf_core.evaluation.rewards.audit import JudgeAudit
from rlhf_core.evaluation.statistics.intervals import Estimate
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.workspace import Workspace

EVALUATIONS = "eval-reward"  # the name and the experiment under which measurements of judges are stored
JUDGE_TAG = "rlhf.audited_judge"  # a hash of its identity
AGREEMENT_TAG = "rlhf.agreement_with_people"


def note_audit(run: Run, identity: str, audit: JudgeAudit | None) -> None:
    """Record an audit, if it is against enough votes that are known to be people's."""
    if audit and audit.by_people and audit.agreement.count >= FEWEST_VOTES:
        run.tags({JUDGE_TAG: digest(identity), AGREEMENT_TAG: json.dumps(asdict(audit.agreement))})


def agreement_with_people(workspace: Workspace, name: str, identity: str) -> Estimate | None:
    """The newest measurement of this very judge, by a round of the recipe or by `rlhf eval-reward`."""
    condition = f"tags.`{JUDGE_TAG}` = '{digest(identity)}'"
    runs = [*runs_of(workspace, name, condition), *runs_of(workspace, EVALUATIONS, condition)]
    newest = max(runs, key=lambda run: run.info.start_time, default=None)
    return Estimate(**json.loads(newest.data.tags[AGREEMENT_TAG])) if newest else None
