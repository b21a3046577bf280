"""Immutable values. Nothing here does I/O, and everything else may import it."""
