"""The drivers that put a Fabric's plan into effect."""
