"""Local steps: each worker trains its own copy of the model, and they merge now and then."""
