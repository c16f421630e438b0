"""Finds faults in a pipeline that times its own operations and links."""
