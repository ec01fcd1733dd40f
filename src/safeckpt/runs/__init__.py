"""A run's folder: listing, selecting, quarantining and pruning its checkpoints. No torch."""
