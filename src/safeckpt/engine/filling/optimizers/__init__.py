"""Loading optimizers."""
