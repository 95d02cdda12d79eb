"""What belongs to the process: its settings, its environment, and what a fork does to it."""
