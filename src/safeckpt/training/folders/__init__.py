"""The places that checkpoints are committed to. No torch."""
