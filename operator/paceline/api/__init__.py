"""The custom resources. These models are the one source of `crds/` and the reference page."""

from paceline.api.fabric import Fabric
from paceline.api.job import TrainingJob
from paceline.api.nodes import NodeRecord
from paceline.api.policy import StragglerPolicy
from paceline.api.remediation import Remediation

__all__ = ["RESOURCES", "Fabric", "NodeRecord", "Remediation", "StragglerPolicy", "TrainingJob"]

RESOURCES = (TrainingJob, StragglerPolicy, Fabric, Remediation, NodeRecord)
