"""A software reference for in-network reduction, after NetReduce."""
