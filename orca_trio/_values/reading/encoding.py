"""Writes typed values as JSON."""

from __future__ import annotations

import collections
import ipaddress
import pathlib
from collections.abc import Mapping
from typing import Any

import msgspec

TEXT_FORMATS: Mapping[type, str] = {
    pathlib.PurePath: "path",
    ipaddress.IPv4Interface: "ipv4interface",
    ipaddress.IPv6Interface: "ipv6interface",
    ipaddress.IPv4Address: "ipv4",
    ipaddress.IPv6Address: "ipv6",
    ipaddress.IPv4Network: "ipv4network",
    ipaddress.IPv6Network: "ipv6network",
}
"""The classes that are made from a string and written as one, each with its schema's `format`."""


def _encode_other(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    is_url = type(value).__module__.startswith("pydantic") and hasattr(value, "unicode_string")
    if is_url or isinstance(value, tuple(TEXT_FORMATS)):
        return str(value)
    if isinstance(value, collections.deque):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


ENCODER = msgspec.json.Encoder(enc_hook=_encode_other)

DECODER = msgspec.json.Decoder(float_hook=msgspec.Raw)
"""Gives the data that readers take. A number with a point or an exponent stays as it was written,
in a `msgspec.Raw`, because a float would lose the digits of one that is meant for a `Decimal`."""

UNWRITABLE = (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError)
"""All that `ENCODER` raises for a value that has no JSON."""


def as_json_data(value: object) -> Any:
    """The lists, dicts and scalars that a value is written as. Raises one of `UNWRITABLE`."""
    return msgspec.json.decode(ENCODER.encode(value))
