"""Checks that a server really leaves a project out, before it is trusted to.

OpenCode has a loader that ignores the switch for that, and our plugin keeps it out by leaning on
its internals. Another version may differ, so the loader is first shown a decoy: a project of our
own, whose one plugin does nothing but say that it was loaded.
"""

from __future__ import annotations

from pathlib import Path

import attrs
import trio

from ..._tasks import in_thread
from ...adapter import write_private
from .instances import ServerApi

PASSED_OVER, LOADED = "orca.decoy.passed", "orca.decoy.loaded"
_DECOY_PLUGIN = f"""console.log('\\n{{"type": "{LOADED}", "properties": {{}}}}');"""

# A version that obeys the switch neither needs our plugin's help nor loads the decoy. Only such
# a version waits this long, and silence counts as safe, so it must outlast a busy machine's delay.
_SILENCE_SECONDS = 20.0


@attrs.define
class Decoy:
    """The decoy of one server."""

    _folder: Path
    _is_safe: bool | None = None
    _heard: trio.Event = attrs.Factory(trio.Event)
    _lock: trio.Lock = attrs.Factory(trio.Lock)

    def note(self, kind: str) -> None:
        """Take our plugin's word that the loader passed the decoy over, or the decoy's own."""
        if kind == LOADED:
            self._is_safe = False
        self._heard.set()

    async def is_left_out(self, api: ServerApi) -> bool:
        """Whether the server leaves the decoy out, and so any project. It is tried only once."""
        async with self._lock:
            if self._is_safe is None:
                answered = await self._show_to_loader(api)
                self._is_safe = answered and self._is_safe is None
            return self._is_safe

    async def _show_to_loader(self, api: ServerApi) -> bool:
        await in_thread(write_private, self._folder / ".opencode/plugins/decoy.js", _DECOY_PLUGIN)
        folder = str(self._folder)
        response = await api.send("GET", "/api/reference", folder, key="location[directory]")
        with trio.move_on_after(_SILENCE_SECONDS):
            await self._heard.wait()
        return response.status == 200 and isinstance(response.body, dict)
