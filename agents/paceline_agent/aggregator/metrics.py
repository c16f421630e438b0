"""The aggregator's Prometheus metrics."""

from prometheus_client import Counter, Gauge

from paceline_agent.aggregator.sums import Reason

JOBS = Gauge("paceline_aggregator_jobs", "Jobs that hold slots.")
CONNECTIONS = Gauge("paceline_aggregator_connections", "Open connections.")
SUMMED_BYTES = Counter("paceline_aggregator_summed_bytes", "Gradients received and added.")
CLOSED = Counter(
    "paceline_aggregator_closed",
    f"Connections that it closed: {', '.join(f'`{reason}`' for reason in Reason)}.",
    ["reason"],
)
# From zero, so that the first shows as a rise.
for _reason in Reason:
    CLOSED.labels(_reason)
