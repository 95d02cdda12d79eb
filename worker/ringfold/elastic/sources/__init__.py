"""Where a loop's batches come from. A source is its data and a small cursor into that."""
