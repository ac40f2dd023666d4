"""The one way in: from whatever a user passes to checked batches, and from results back."""
