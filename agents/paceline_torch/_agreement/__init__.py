"""How all ranks come to do one thing at one step, through the job's own store."""
