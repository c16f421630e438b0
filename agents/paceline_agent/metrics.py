"""The agent's Prometheus metrics. No label holds anything that a pod can choose."""

from collections.abc import Mapping, Sequence

from prometheus_client import Counter, Gauge

from paceline.telemetry.counters import Port, Trouble
from paceline.wire.reports import NicAnomaly

PODS = Gauge("paceline_agent_pods", "Training pods on this node.")
REPORTS = Counter("paceline_agent_reports", "Reports, `delivered` or `failed`.", ["result"])
LINES = Counter(
    "paceline_agent_lines", "Lines of telemetry, `used`, `skipped` or `lost`.", ["result"]
)
PROBE_BYTES = Counter("paceline_agent_probe_bytes", "Probes and answers sent, with their framing.")
# From zero, so that the first of either shows as a rise.
REPORTS.labels("failed")
LINES.labels("skipped")
LINES.labels("lost")

_TRAFFIC = Gauge("paceline_port_bytes_per_second", "Recent traffic.", ["port", "direction"])
_RATE = Gauge("paceline_port_rate_gbps", "The link's rate.", ["port"])
_TROUBLE = Gauge(
    "paceline_port_trouble", "1 while a busy port shows signs of it, else 0.", ["port", "trouble"]
)
_SATURATED = Gauge(
    "paceline_port_saturated_counters", "Counters stuck at their highest value.", ["port"]
)


def show_ports(
    ports: Sequence[Port], rates: Mapping[str, tuple[float, float]], anomalies: Sequence[NicAnomaly]
) -> None:
    for gauge in _TRAFFIC, _RATE, _TROUBLE, _SATURATED:
        gauge.clear()
    shown = {(anomaly.port, anomaly.trouble) for anomaly in anomalies}
    for port in ports:
        for direction, rate in zip(("tx", "rx"), rates[port.name], strict=True):
            _TRAFFIC.labels(port.name, direction).set(rate)
        for trouble in Trouble:
            _TROUBLE.labels(port.name, trouble).set((port.name, trouble) in shown)
        _SATURATED.labels(port.name).set(len(port.saturated))
        if port.rate_gbps:
            _RATE.labels(port.name).set(port.rate_gbps)
