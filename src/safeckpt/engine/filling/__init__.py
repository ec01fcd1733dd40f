"""Loading into live objects: a plan that changes nothing, then its execution."""
