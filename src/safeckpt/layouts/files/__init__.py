"""Opening and checking single files, which are told apart by content."""
