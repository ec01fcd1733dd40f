"""Switching safeckpt on for code that never mentions it. Nothing here imports torch before that code does."""
