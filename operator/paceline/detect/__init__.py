"""From steps to findings. Pure: it sees telemetry and what it concluded before, nothing else."""

from paceline.detect.detector import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
