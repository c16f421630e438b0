"""The lab: a real Kubernetes cluster on one Linux machine, its faults, and the demo."""
