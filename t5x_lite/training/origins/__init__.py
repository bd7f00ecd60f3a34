"""What a run starts from or carries on from, and the keys and weights that come with that."""
