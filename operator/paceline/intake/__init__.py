"""What comes in: the agents' reports."""
