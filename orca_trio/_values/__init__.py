"""Values and small helpers. Nothing here does I/O, and everything else may import it."""
