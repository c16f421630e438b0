"""Four Kubernetes nodes and four spines, each in namespaces of its own."""
