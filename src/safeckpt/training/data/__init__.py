"""A data loader's place in its data."""
