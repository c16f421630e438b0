"""The strategies by which `ReweightPaths` shares traffic among paths."""

from paceline.api.fabric import StrategyName
from paceline.fabric.strategies.flow import Flow
from paceline.fabric.strategies.spray import Spray
from paceline.fabric.strategies.strategy import Strategy

STRATEGIES: dict[StrategyName, Strategy] = {StrategyName.FLOW: Flow(), StrategyName.SPRAY: Spray()}
