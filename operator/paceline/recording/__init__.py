"""Every input to one job's detector and policy, kept so that they can be run again."""
