"""From flat records to a file, at once or in the background."""
