"""From NCCL Inspector's output to a job's time in each operation, step by step."""
