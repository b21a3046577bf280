"""One folder for each agent CLI."""
