"""From the agents' probes and link loads to bad paths and colliding flows."""
