"""Held-out losses, a task's metrics, and the best step so far."""
