"""Saving and resuming a training run: `Run`, and the `Checkpointer` on top of it."""
