"""Checkpoints that safeckpt did not write."""
