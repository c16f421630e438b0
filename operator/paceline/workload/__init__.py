"""A job's pods: what they are made of, and what their states mean for the job. Pure."""
