"""Bytes in places: local disks and file objects, and how a file is published."""
