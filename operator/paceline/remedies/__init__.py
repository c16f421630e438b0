"""One module for each remedy: its plan, its effects, and what it observes of them. Pure."""

from paceline.api.policy import RemedyName
from paceline.api.remediation import Remediation
from paceline.remedies.base import Effects, Remedy, Ticket
from paceline.remedies.evacuate import Evacuate
from paceline.remedies.rebalance_batch import RebalanceBatch
from paceline.remedies.reconnect import Reconnect
from paceline.remedies.reduction.remedy import InNetworkReduction
from paceline.remedies.replan_pipeline import ReplanPipeline
from paceline.remedies.reroute import Multipath, ReorderRing
from paceline.remedies.reweight_paths import ReweightPaths

REMEDIES: dict[RemedyName, Remedy] = {
    RemedyName.REPLAN_PIPELINE: ReplanPipeline(),
    RemedyName.REWEIGHT_PATHS: ReweightPaths(),
    RemedyName.IN_NETWORK_REDUCTION: InNetworkReduction(),
    RemedyName.REBALANCE_BATCH: RebalanceBatch(),
    RemedyName.REORDER_RING: ReorderRing(),
    RemedyName.MULTIPATH: Multipath(),
    RemedyName.RECONNECT: Reconnect(),
    RemedyName.EVACUATE: Evacuate(),
}


def effects_of(remediation: Remediation, ticket: Ticket = lambda _: "") -> Effects:
    remedy = REMEDIES[remediation.spec.remedy]
    return remedy.effects(remediation, ticket) if remediation.phase.in_force else Effects()
