"""The scripted model is served by the same loop as Python tools are."""

from orca_trio._wire.http import Client, HttpRequest, serve

__all__ = ["Client", "HttpRequest", "serve"]
