"""Keeps the last few readings of every port, and says what they are a sign of."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from paceline.telemetry.counters import Port, anomalies, bytes_per_second
from paceline.wire.reports import NicAnomaly
from paceline_agent import metrics
from paceline_agent.nics.ethtool import driver_statistics
from paceline_agent.nics.interfaces import interfaces
from paceline_agent.nics.sysfs import SYSFS, bond_members, rdma_ports

log = logging.getLogger(__name__)

NO_TRAFFIC = "its traffic cannot be read, so its counters can place no fault"

_READING_EVERY_S, _READINGS_KEPT = 2.0, 6
_MAX_SYMPTOMS = 32


def all_ports(sysfs: Path = SYSFS) -> list[Port]:
    """An RDMA port takes in its driver's statistics, where its pauses are counted.

    It leaves the kernel's own behind, since RDMA traffic passes the kernel by.
    """
    plain, ports = {port.device: port for port in interfaces()}, []
    for port, names in rdma_ports(sysfs):
        statistics = Counter[str]()
        for name in names:
            for member in name, *bond_members(name):  # a bond has no statistics of its own
                statistics.update(driver_statistics(member) if plain.pop(member, None) else {})
        ports.append(replace(port, counters={**statistics, **port.counters}).with_traffic())
    return [*ports, *plain.values()]


class PortWatch:
    def __init__(self, read: Callable[[], list[Port]] = all_ports) -> None:
        self._read = read
        self._readings: deque[tuple[float, list[Port]]] = deque(maxlen=_READINGS_KEPT)
        self._best_gbps: dict[str, float] = {}
        self._anomalies: list[NicAnomaly] = []
        self._warned = False

    def anomalies(self) -> list[NicAnomaly]:
        now = time.monotonic()
        if self._readings and now - self._readings[-1][0] < _READING_EVERY_S:
            return self._anomalies
        try:
            ports = self._read()
        except Exception as error:  # no driver's quirk may stop the job's own telemetry
            if not self._warned:
                log.warning("Cannot read the NICs' counters: %s", error)
            self._warned, ports = True, []
        self._readings.append((now, ports))
        for port in ports:
            if port.tx_bytes is None and port.name not in self._best_gbps:
                log.warning("%s: %s.", port.name, NO_TRAFFIC)
            self._best_gbps[port.name] = max(port.rate_gbps or 0, self._best_gbps.get(port.name, 0))

        then, before = self._readings[0]
        if now > then:
            self._anomalies = anomalies(before, ports, now - then, self._best_gbps)[:_MAX_SYMPTOMS]
            earlier = {port.name: port for port in before}
            rates = {p.name: bytes_per_second(earlier.get(p.name, p), p, now - then) for p in ports}
            metrics.show_ports(ports, rates, self._anomalies)
        return self._anomalies
