"""`paceline plan`: a pipeline described in a file, its best plan, and how good that is."""
