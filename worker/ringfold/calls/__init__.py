"""A collective's way from its prepared form, through the queue, to its agreed outcome."""
