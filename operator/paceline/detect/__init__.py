"""From telemetry to findings. Pure: it sees that and what it concluded before, nothing else."""
