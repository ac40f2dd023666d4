"""From samples to radii: all at once in memory, or as a state that batches are added to."""
