"""Watches a pipeline schedule of torch's, and changes its order between steps."""
