"""What everything that takes samples in batches shares: merging, here or among processes."""
