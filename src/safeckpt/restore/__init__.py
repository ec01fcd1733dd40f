"""Loading into live objects: plan, apply, and check the result."""
