"""The storage interface, and what every storage shares."""
