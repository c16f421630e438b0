"""The strategies by which `ReweightPaths` shares traffic among paths."""

from paceline.api.fabric import StrategyName
from paceline.remedies.paths.flow import Flow
from paceline.remedies.paths.spray import Spray
from paceline.remedies.paths.strategy import Strategy

STRATEGIES: dict[StrategyName, Strategy] = {StrategyName.FLOW: Flow(), StrategyName.SPRAY: Spray()}
