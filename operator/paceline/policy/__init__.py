"""From findings, policy, history and time to decisions. Pure."""
