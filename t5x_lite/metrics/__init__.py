"""Scores of predictions against gold answers. Each is 1 at best, and never NaN."""
