"""Moves samples from a slow rank to its data-parallel peers."""
