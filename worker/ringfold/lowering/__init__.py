"""From transfers to a program for the pump, with the tuning for each class of link."""
