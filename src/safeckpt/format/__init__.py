"""What the bytes mean: the header, its records and the checksums. See docs/reference/format.md."""
