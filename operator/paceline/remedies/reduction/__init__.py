"""InNetworkReduction: the remedy, its choice of aggregators, and its cost model."""
