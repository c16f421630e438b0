"""What comes in: the agents' reports, and the answers of Prometheus."""
