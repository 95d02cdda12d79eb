"""Opening the links between workers. The pump then moves the bytes."""
