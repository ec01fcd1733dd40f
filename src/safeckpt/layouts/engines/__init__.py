"""The files in which DeepSpeed, torch.distributed.checkpoint and FSDP keep a state that ranks have divided."""
