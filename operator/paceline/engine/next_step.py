"""Says what a person should do next about a job: a command, or the section of a runbook."""

from collections.abc import Sequence

from paceline.api.diagnosis import FindingKind, Health
from paceline.api.job import JobPhase, TrainingJob
from paceline.api.policy import RemedyName
from paceline.api.remediation import BUDGET_SPENT, Remediation, RemediationPhase
from paceline.policy.inputs import JobInputs
from paceline.remedies.evacuate import NO_SPARE_NODE, culprits
from paceline.remedies.rebalance_batch import NO_CONSENT

_DEGRADED = "the runbook PacelineJobDegraded"


def next_step(
    job: TrainingJob, remediations: Sequence[Remediation], inputs: JobInputs
) -> str | None:
    """None if there is nothing to do. It holds no measured figure, since it is stored."""
    status, verdict = job.status, job.status.condition("Healthy")
    if status.phase is not JobPhase.RUNNING or not verdict:
        return None
    if verdict.reason == "NoTelemetry":
        return f"See which part is silent: paceline doctor -n {job.metadata.namespace}"
    waiting = (r for r in remediations if r.phase is RemediationPhase.PROPOSED and not r.unjudged)
    if held := next(filter(None, (_for_held(r, job, inputs) for r in waiting)), None):
        return held
    if trial := next((r for r in remediations if r.phase.on_trial), None):
        return (
            f"Nothing yet. {trial.spec.remedy} is being tried, and is undone if it does not help."
        )
    if status.health is Health.DEGRADED:
        return _for_degraded(job, remediations, verdict.reason)
    if places := " and ".join(dict.fromkeys(finding.place for finding in status.findings)):
        return f"Nothing is urgent. To have {places} mended, attach to a ticket: {_report(job)}"
    return None


def _for_held(proposed: Remediation, job: TrainingJob, inputs: JobInputs) -> str | None:
    name, remedy, namespace = proposed.metadata.name, proposed.spec.remedy, job.metadata.namespace
    edit = f"kubectl edit stragglerpolicy {job.policy}"
    paused = "--all" if inputs.cluster.all_paused else job.address
    return {
        "AwaitingApproval": f"Reject {remedy}, or run: paceline approve {name} -n {namespace}",
        # Other jobs share its policy, and an upgrade resets a preset.
        "Observing": f"The job is only observed. To let {remedy} act, give it another spec.policy: "
        f"kubectl edit trainingjob {job.address}",
        "Paused": f"{remedy} waits for the pause to end: paceline resume {paused}",
        "BreakerOpen": "Follow the runbook PacelineBreakerOpen.",
        "GuardFiring": f"{remedy} waits for a guard to stop firing. To change the guard: {edit}",
        "GuardUnknown": f"{remedy} waits for a guard that cannot be evaluated: paceline doctor",
        BUDGET_SPENT: "Follow the runbook PacelineBudgetSpent.",
    }.get(proposed.reason or "")


def _for_degraded(job: TrainingJob, remediations: Sequence[Remediation], reason: str) -> str:
    status = job.status
    if any(finding.kind is FindingKind.HANG for finding in status.findings):
        return "Follow the runbook PacelineJobHangs."
    if reason == "ShortOfCpu":
        return f"Look for other busy programs on those nodes, as {_DEGRADED} says."
    if any(finding.path for finding in status.findings):
        return "See why its traffic has not been moved: paceline fabric"
    if not (found := culprits(status.findings)):
        return f"No node is known to be at fault. Follow {_DEGRADED}."

    active = [r for r in remediations if r.phase is RemediationPhase.ACTIVE]
    worst = max(found, key=lambda f: (not any(r.answers(f) for r in active), f.cost_ms or 0))
    evacuation = status.availability(RemedyName.EVACUATE)
    if not evacuation or not evacuation.available:
        return f"To have {worst.place} mended, attach to a ticket: {_report(job)}"
    nodes = "".join(f" --node {node}" for node in dict.fromkeys(worst.nodes))
    first = "Free a node, and then leave" if NO_SPARE_NODE in (evacuation.reason or "") else "Leave"
    rebalancing = status.availability(RemedyName.REBALANCE_BATCH)
    could_rebalance = rebalancing and rebalancing.reason == NO_CONSENT and not worst.stages
    hint = "With balanced() in its script, a slow GPU would cost this job far less. "
    return (
        hint * bool(could_rebalance and worst.kind is FindingKind.COMPUTE)
        + f"{first} now, at the cost of a restart: paceline evacuate {job.address}{nodes}"
    )


def _report(job: TrainingJob) -> str:
    return f"paceline report {job.address}"
