"""`paceline nodes`: what each node has cost, and an administrator's word on one."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from paceline import kube
from paceline.analysis.terminal import plain
from paceline.api import NodeRecord, StragglerPolicy
from paceline.api.nodes import Incident
from paceline.api.policy import DEFAULT_POLICY, SuspectNodes
from paceline.api.spelling import nearest
from paceline.api.units import in_words
from paceline.client.access import Access, ClientError
from paceline.client.actions import Done
from paceline.client.story import hours


async def ranked_nodes(access: Access) -> tuple[list[NodeRecord], SuspectNodes]:
    """The costliest first, with the rules that they are judged by."""
    body, now = await access.api.get(kube.POLICIES, "", DEFAULT_POLICY), datetime.now(UTC)
    rules = StragglerPolicy.model_validate(body).spec.suspect_nodes if body else SuspectNodes()
    records = map(NodeRecord.model_validate, await access.listed(kube.NODE_RECORDS))
    shown = (record for record in records if record.since_cleared() or record.spec.suspect)
    return sorted(shown, key=lambda record: -record.gpu_hours(rules, now)), rules


def nodes_json(records: Sequence[NodeRecord], rules: SuspectNodes) -> dict[str, Any]:
    now = datetime.now(UTC)
    return {
        "items": [
            {"node": record.metadata.name, "gpuHoursLost": round(record.gpu_hours(rules, now), 3)}
            | record.status.to_manifest()
            for record in records
        ]
    }


def node_list(records: Sequence[NodeRecord], rules: SuspectNodes) -> RenderableType:
    if not records:
        return Text(f"No node has slowed a job in the last {rules.fade_after}.")
    now, table = datetime.now(UTC), Table(box=None, pad_edge=False, padding=(0, 1))
    for name in "NODE", "LOST*", "INCIDENTS", "LATEST", "LAST CLEAN", "AVOIDED BY":
        table.add_column(name, overflow="fold")
    notes = []
    for record in records:
        status, incidents = record.status, record.since_cleared()
        namespaces = sorted({incident.namespace for incident in record.counted(rules, now)})
        table.add_row(
            plain(record.metadata.name),
            hours(record.gpu_hours(rules, now)),
            str(len(incidents)),
            plain(_in_words(incidents[-1], now) if incidents else ""),
            f"{in_words(now - status.last_clean_time)} ago" if status.last_clean_time else "",
            Text("all jobs", "red") if status.suspect else plain(", ".join(namespaces) or "none"),
        )
        if status.reason:
            said = ". ".join(filter(None, (status.reason, status.taint)))
            notes.append(plain(f"{record.metadata.name} is suspect. {said}.", "yellow"))
    footer = "* GPU-hours, with old incidents faded. After repair: paceline nodes clear NODE"
    return Group(table, *notes, Text(footer, "dim"))


async def clear(access: Access, node: str) -> Done:
    if not (body := await access.api.get(kube.NODE_RECORDS, "", node)):
        known = await access.api.names(kube.NODE_RECORDS)
        raise ClientError(
            f"{node} has no record, so nothing counts against it.{nearest(node, known)}"
        )
    spec = {"clearedAt": datetime.now(UTC).isoformat(), "suspect": None}
    changed = await access.api.patch(kube.NODE_RECORDS, body, {"spec": spec})
    stays = "A running job that was evacuated from it keeps off it, until that is reverted."
    return Done([f"Cleared {node}. New jobs may use it again.", stays], changed)


async def mark(access: Access, node: str, reason: str) -> Done:
    api, spec = access.api, {"spec": {"suspect": reason}}
    if body := await api.get(kube.NODE_RECORDS, "", node):
        changed = await api.patch(kube.NODE_RECORDS, body, spec)
    elif node in (known := await api.names(kube.NODES)):
        changed = await api.create(kube.NODE_RECORDS, {"metadata": {"name": node}, **spec})
    else:
        raise ClientError(f"the cluster has no node {node}.{nearest(node, known)}")
    return Done([f"Marked {node} as suspect. New jobs prefer other nodes."], changed)


def _in_words(incident: Incident, now: datetime) -> str:
    what = incident.part or (incident.peer and f"the link to {incident.peer}")
    when = f"{in_words(now - incident.until)} ago" if incident.until else "now"
    where = f" on {what}" if what else ""
    return f"{incident.kind}{where} in {incident.namespace}/{incident.job}, {when}"
