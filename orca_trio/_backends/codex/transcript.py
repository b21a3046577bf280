"""Reads from a thread's transcript what the protocol does not tell. These functions block."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator
from typing import Any

from ..._wire.decoding import MessageDecoder, dig, listed, text_of
from .items import RAW_CALLS, SCRIPT, string

_SCRIPT_ENDINGS = ("Script completed", "Script failed", "Script terminated")


def recorded_tools(path: str) -> list[Any]:
    """The dynamic tools that the thread was started with, and keeps for life."""
    try:
        with open(path, "rb") as file:
            header = next(_payloads([file.readline()]), None)
    except (OSError, ValueError):
        return []
    return listed(dig(header, "dynamic_tools"))


def calls_behind(path: str, turn_id: str, item_id: str) -> list[dict[str, Any]]:
    """The call that an item stands for, as the model wrote it, or else the scripts now running."""
    scripts: dict[str, dict[str, Any]] = {}
    for entry in entries_since(path, turn_id):
        id = string(entry.get("call_id"))
        if entry.get("type") in RAW_CALLS and id == item_id:
            return [entry]
        if entry.get("type") in RAW_CALLS and entry.get("name") == SCRIPT:
            scripts[id] = entry
        elif text_of(entry.get("output")).startswith(_SCRIPT_ENDINGS):
            scripts.pop(id, None)
    return list(scripts.values())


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
