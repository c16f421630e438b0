"""Reads the node's RDMA ports and network interfaces."""
