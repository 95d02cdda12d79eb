"""From schedules to programs for the pump, and the one executor that runs them."""
