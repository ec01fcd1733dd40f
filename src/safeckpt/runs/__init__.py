"""A run's folder: listing, selecting and pruning its checkpoints. No torch."""
