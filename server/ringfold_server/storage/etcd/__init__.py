"""The store that several coordinators share."""
