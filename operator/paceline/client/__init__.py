"""What the `paceline` command reads from a cluster, and asks of it."""
