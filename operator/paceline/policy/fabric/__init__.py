"""From probes, the jobs' policies and time to a Fabric's one plan."""
