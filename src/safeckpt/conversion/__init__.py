"""Converting and comparing checkpoints, without building their state."""
