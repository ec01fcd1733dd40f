"""The pickles that `torch.save` writes."""
