"""What each collective means: from a request to its signature and its transfers. It is pure."""
