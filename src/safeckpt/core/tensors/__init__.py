"""Devices, copies, casts, and the stand-in for a sharded tensor."""
