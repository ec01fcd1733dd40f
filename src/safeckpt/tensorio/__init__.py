"""The one writer and the one reader of tensor bytes."""
