"""One module for each kind of telemetry that a job's pods and their nodes report."""
