"""What users call: `attach`, `Group` and `Handle`."""
