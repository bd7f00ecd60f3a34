"""What `predict` can do with a model, a file for each."""
