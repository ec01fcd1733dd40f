"""What transformers, PEFT and PyTorchModelHubMixin expect of a folder. None of them is imported first."""
