"""Joining the states of a pipeline's stages into the state that one process would have for the whole model."""
