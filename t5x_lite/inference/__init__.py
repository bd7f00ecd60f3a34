"""Uses a trained model: generating, scoring and predicting."""
