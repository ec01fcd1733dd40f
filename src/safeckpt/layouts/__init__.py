"""The kinds of checkpoint on disk, one module each: how to detect, open and check them. No torch up front."""
