"""One module for each remedy: whether it is available, its plan, and its gain. Pure."""

from paceline.api.policy import RemedyName
from paceline.remedies.base import Remedy
from paceline.remedies.evacuate import Evacuate
from paceline.remedies.reduction.remedy import InNetworkReduction
from paceline.remedies.replan_pipeline import ReplanPipeline
from paceline.remedies.reweight_paths import ReweightPaths

REMEDIES: dict[RemedyName, Remedy] = {
    RemedyName.REPLAN_PIPELINE: ReplanPipeline(),
    RemedyName.REWEIGHT_PATHS: ReweightPaths(),
    RemedyName.IN_NETWORK_REDUCTION: InNetworkReduction(),
    RemedyName.EVACUATE: Evacuate(),
}
