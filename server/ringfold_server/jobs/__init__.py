"""The state machine of all the jobs of a coordinator: seats, lobbies, names and operators."""
