"""The runtime: everything about a run that is the same for every backend."""
