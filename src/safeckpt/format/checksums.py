"""XXH3 over fixed-size chunks of each tensor."""

import xxhash

# Small enough to be hashed while it is still in a core's cache, large enough to keep the header small.
CHUNK = 512 << 10
DIGEST = 8

digest = xxhash.xxh3_64_digest


def chunk_count(nbytes: int) -> int:
    return -(-nbytes // CHUNK)


def digests(data: memoryview) -> bytes:
    """The packed checksums of `data`, which starts at a chunk boundary of one tensor."""
    if len(data) <= CHUNK:
        return digest(data)
    return b"".join([digest(data[start : start + CHUNK]) for start in range(0, len(data), CHUNK)])


def header_digest(header: bytes | bytearray, own_place: slice) -> bytes:
    """The checksum, in hex, of everything before the data except the checksum itself."""
    hasher = xxhash.xxh3_64(memoryview(header)[: own_place.start])
    hasher.update(memoryview(header)[own_place.stop :])
    return hasher.hexdigest().encode()
