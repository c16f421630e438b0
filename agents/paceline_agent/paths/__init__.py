"""This node's part in a Fabric: probing its paths, and steering traffic among them."""
