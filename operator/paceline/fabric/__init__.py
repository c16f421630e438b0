"""From the agents' probes and the jobs' policies to a Fabric's one plan. Pure."""
