"""Joins slow transfers with NIC counters. A counter can place a fault, but never raises one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import median

from paceline.api.diagnosis import FindingKind
from paceline.detect.collective.faults import Fault
from paceline.telemetry.nccl.operations import Process
from paceline.telemetry.sources.nics import NodeAnomalies
from paceline.telemetry.store import Telemetry
from paceline.wire.reports import NicAnomaly

_STANDS_OUT = 10
"""Pauses and congestion marks are normal under load, so a node is compared with the others."""


def with_port(fault: Fault, telemetry: Telemetry, processes: Iterable[Process]) -> Fault:
    if fault.kind is not FindingKind.NETWORK or fault.ended:
        return fault
    hosts, nics = telemetry.hosts, {host.node: seen for host, seen in telemetry.nics.items()}
    involved = {hosts[name].node for name in fault.involved_hosts} & nics.keys()
    ends = {hosts[name].node for name in fault.hosts}
    odd = {node: found for node in ends or involved if (found := _odd_one(node, involved, nics))}
    if len(odd) != 1:
        return fault

    ((node, anomaly),) = odd.items()
    on_node = {
        p for p in processes if p.host in fault.involved_hosts and hosts[p.host].node == node
    }
    return replace(
        fault,
        processes=fault.processes or tuple(sorted(on_node)),
        likely=False,
        port=f"{node}/{anomaly.port}",
        evidence=f"{fault.evidence}; {anomaly.port} on {node} shows {anomaly.evidence}",
    )


def _odd_one(node: str, involved: set[str], nics: Mapping[str, NodeAnomalies]) -> NicAnomaly | None:
    def rate(other: str, counter: str) -> float:
        recent = nics[other].recent
        return max((s.per_second for s in recent if s.counter == counter), default=0)

    for anomaly in nics[node].settled if node in nics else ():
        others = [rate(other, anomaly.counter) for other in involved - {node}]
        if others and anomaly.per_second > _STANDS_OUT * median(others):
            return anomaly
    return None
