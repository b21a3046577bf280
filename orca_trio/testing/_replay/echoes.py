"""The messages in which a CLI repeats its instructions, which no translator reads.

They hold the vendor's prompt, and the user's AGENTS.md and skills, so a recording leaves them out.
"""

from __future__ import annotations


def echoes_instructions(tag: str, message: object) -> bool:
    """Whether this message of a built-in backend, as JSON data, is one of them."""
    match tag, message:
        case "codex", {"method": "rawResponseItem/completed", "params": {"item": {"role": role}}}:
            return bool(role != "assistant")  # AGENTS.md is sent in the user's name
        case "pi", {"message": {"role": "system"}}:
            return True
        case "acp", {"params": {"update": {"sessionUpdate": "available_commands_update"}}}:
            return True
    return False
