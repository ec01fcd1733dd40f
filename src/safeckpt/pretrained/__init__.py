"""What transformers and PEFT expect of a folder of weights."""
