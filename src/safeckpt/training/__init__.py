"""Training runs: their folders, retention, random state, data position and signals."""
