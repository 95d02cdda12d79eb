"""Users' values, as flat host arrays and back."""
