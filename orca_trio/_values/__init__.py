"""Values, and the checks on them. Everything else may import this."""
