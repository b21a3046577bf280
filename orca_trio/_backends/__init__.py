"""One folder for each agent CLI. Importing one of them loads none of the others."""
