"""From a file to tensors, whole or resharded."""
