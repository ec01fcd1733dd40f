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

# Of a compressed pickle without its tensors, and of the metadata of torch.distributed.checkpoint.
MAX_PICKLE_BYTES = 2**30

# In a pickle, the elements that `expand` adds to its tensors. Every reader has to spell them out.
MAX_EXPANDED_ELEMENTS = 2**30

# In a pickle, the items that come from using a tuple again: this many, and so many more for each byte.
REPEATS_ALLOWED = 2**20
REPEATS_PER_BYTE = 16
