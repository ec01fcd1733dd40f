"""Making a folder of files visible at once, and recovering after a crash."""
