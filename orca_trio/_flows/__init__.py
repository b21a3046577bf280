"""Flows: a directory, tools, a budget and saved stages for everything beneath them."""
