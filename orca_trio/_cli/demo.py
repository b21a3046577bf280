"""`orca-trio demo`: who plays the agent, and the order of the scenes."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from .._backends.select import BACKENDS, PROGRAMS
from .._display.styles import BAD, styled
from .._display.text import harmless
from ..testing._fake_agent import FakeClaude
from ..testing._model import ScriptedModel
from .output import show, tell
from .scenes import SCENES, Cast, NotAsShown


async def demo(name: str | None) -> int:
    """0 only if every claim that it prints was seen to hold."""
    if name is not None and shutil.which(PROGRAMS[name].executable) is None:
        await tell(f"orca-trio: {name} is not installed; run `{PROGRAMS[name].install_command}`")
        return 1
    async with _bundled_agent() if name is None else _real_cli(name) as cast:
        await show(f"{cast.introduction}\nThe processes, the files and the test are real.")
        try:
            for number, (title, scene) in enumerate(SCENES.items(), 1):
                await show(f"\n{styled(f'{number}. {title}', 'bold')}")
                await scene(cast)
        except NotAsShown as surprise:
            await show(f"{BAD} {harmless(str(surprise))}")
            return 1
    await show('\nAll as shown. Next: `orca-trio doctor`, then `orca-trio run "your task"`.')
    return 0


@asynccontextmanager
async def _bundled_agent() -> AsyncIterator[Cast]:
    with tempfile.TemporaryDirectory(prefix="orca-trio-demo-") as folder:
        yield Cast(
            "The agent here is scripted: no model is called, and no account is needed.",
            Path(folder),
            lambda task, steps: (FakeClaude(*steps, cwd=folder), task),
        )


@asynccontextmanager
async def _real_cli(name: str) -> AsyncIterator[Cast]:
    async with ScriptedModel() as model:
        backend = BACKENDS[name](**model.options)
        yield Cast(
            f"This is the real {name} CLI, on a scripted local model: no account is needed.",
            model.workdir,
            lambda task, steps: (backend, model.prompt(*steps, text=task)),
        )
