"""Ordered messages between two ranks, over TCP connections that may die. It knows no tensors."""
