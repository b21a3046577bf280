"""Reads from a thread's transcript what the protocol does not tell. These functions block."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator
from typing import Any

from ..._wire.decoding import MessageDecoder, dig, listed
from .items import RAW_CALLS


def recorded_tools(path: str) -> list[Any]:
    """The dynamic tools that the thread was started with, and keeps for life."""
    try:
        with open(path, "rb") as file:
            header = next(_payloads([file.readline()]), None)
    except (OSError, ValueError):
        return []
    return listed(dig(header, "dynamic_tools"))


def call_behind(path: str, turn_id: str, item_id: str) -> dict[str, Any] | None:
    """The latest call with an item's id, as the model wrote it. A script's calls are not there."""
    calls = (
        entry for entry in entries_since(path, turn_id)[::-1] if entry.get("type") in RAW_CALLS
    )
    return next((call for call in calls if call.get("call_id") == item_id), None)


def entries_since(path: str, id: str) -> list[dict[str, Any]]:
    """The entries from the first that names `id`. Empty if the file cannot be read."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            found = data.find(f'"{id}"'.encode())
            tail = data[data.rfind(b"\n", 0, found) + 1 :] if found >= 0 else b""
    except (OSError, ValueError):
        return []
    return list(_payloads(tail.split(b"\n")))


def _payloads(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for entry in map(MessageDecoder().decode, lines):
        if isinstance(payload := dig(entry, "payload"), dict):
            yield payload
