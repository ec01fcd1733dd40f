"""`diagnose`: why training runs out of memory, and other mistakes in its set-up."""
