"""Wrapped and sharded models and optimizers: DDP, FSDP, DTensor and ZeRO."""
