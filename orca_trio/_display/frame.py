"""One picture of what is running."""

from __future__ import annotations

import heapq
import time

from rich.cells import cell_len, set_cell_size

from .board import Agent, Board, Row
from .text import duration, styled, tokens

MOST_LINES = 14
_WIDEST = 120
_NARROWEST_WITH_PROMPTS = 70
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


def draw_frame(board: Board, columns: int, lines: int) -> list[str]:
    """Styled lines that fit a terminal of this size, with room to spare above them."""
    rows = list(board.rows.values())
    width, room = min(columns - 1, _WIDEST), min(MOST_LINES, lines - 2) - 1
    if not rows or room < 1:
        return []
    count = len(rows) if len(rows) <= room else room - 1
    shown = heapq.nsmallest(count, rows, key=lambda row: row.place)
    agents = (row for row in shown if isinstance(row, Agent))
    titles = max((cell_len(_indent(row) + row.title) for row in agents), default=0)
    frame = [_draw_row(row, width, titles) for row in shown]
    if hidden := len(rows) - count:
        frame.append(styled(_fit(f"… and {hidden} more", width), "dim"))
    return [*frame, styled(_fit(board.totals(), width), "bold")]


def _draw_row(row: Row, width: int, title_width: int) -> str:
    indent = _indent(row)
    figures = f"{duration(row.seconds):>7}"
    if width >= _NARROWEST_WITH_PROMPTS and isinstance(row, Agent):
        figures = f"{tokens(row.conversation.usage):>14}{figures}"
    room = width - len(indent) - len(figures) - 2
    if isinstance(row, Agent):
        mark = styled(_SPINNER[int(time.monotonic() * 10) % len(_SPINNER)], "cyan")
        title = _fit(row.title, min(room, title_width - len(indent)))
        body = title + _draw_work(row, room - cell_len(title), width >= _NARROWEST_WITH_PROMPTS)
    else:
        mark, body = row.mark, styled(_fit(row.title, room), "bold")
    return f"{indent}{mark} {body}{styled(figures, 'dim')}"


def _draw_work(agent: Agent, room: int, with_prompt: bool) -> str:
    prompt = _fit(f"  {agent.prompt}", room * 2 // 5 if with_prompt else 0)
    calls = list(agent.open_calls.values())
    doing = "stopping" if agent.conversation.signal.aborted else (calls or [agent.doing])[-1]
    return styled(prompt, "dim") + styled(_fit(f"  {doing}", room - cell_len(prompt)), "yellow")


def _indent(row: Row) -> str:
    return "  " * min(len(row.place) - 1, 6)


def _fit(text: str, cells: int) -> str:
    if cells <= 0:
        return ""
    return set_cell_size(text, cells - 1) + "…" if cell_len(text) > cells else _pad(text, cells)


def _pad(text: str, cells: int) -> str:
    return text + " " * (cells - cell_len(text))
