"""The loop over steps, and all that watches it: logs, the spike guard and signals."""
