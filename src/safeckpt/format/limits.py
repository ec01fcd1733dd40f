"""What a file may hold. The writer and the reader enforce the same limits."""

# Where stock safetensors readers stop.
MAX_HEADER_BYTES = 100_000_000

# Containers within containers. Real checkpoints have fewer than ten levels; this many still fit
# Python's default stack.
MAX_NESTING = 100

# Where torch's own operations stop.
MAX_DIMENSIONS = 64

# Sizes and strides are signed 64-bit integers in torch.
MAX_SIZE = 2**63 - 1
