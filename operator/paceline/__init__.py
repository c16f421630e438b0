"""Paceline's operator, and the formats and planner that it shares with the training process."""

__version__ = "0.1.0"
