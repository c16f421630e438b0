"""What a rank measures of itself: its steps, its waits for others, and its wait for a CPU."""
