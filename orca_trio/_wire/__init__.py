"""What adapters for agent CLIs have in common: process, framing, requests, retries, errors."""
