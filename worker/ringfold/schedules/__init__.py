"""Schedules are data: pure functions say what one rank sends, receives and folds, and when."""
