"""Decides which of the coordinators that share a store may write it."""
