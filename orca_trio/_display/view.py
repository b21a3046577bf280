"""All that the display draws with rich. Import this only in a worker thread: rich is slow to load.

Text reaches rich only as `Text` and `Segment`, so nothing in it is ever read as markup.
"""

from __future__ import annotations

import heapq
import io
import time
from collections.abc import Sequence

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console, ConsoleRenderable, Group
from rich.live import Live
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.style import Style
from rich.text import Text

from .board import AgentRow, Board, BoardRow, Whereabouts
from .text import StyledText, duration, spans_of, tokens

MOST_LINES = 14
_WIDEST = 120
_NARROWEST_WITH_PROMPTS = 70
_SPINNER = Spinner("dots")

# rich's `Control` has none of these.
_ERASE_BELOW = "\x1b[J"
_MAKE_ROOM = "\x1bD"  # it moves down or scrolls, and unlike a newline it keeps the column
_LEAVE_CURSOR = "\x1b7\x1b[?7l"  # wrapping is off, as a terminal may think a character wider
_RETURN_TO_CURSOR = "\x1b[?7h\x1b8"


class LiveView(Live):
    """A live view that hangs below the cursor, which stays where the program left it.

    `Live` alone keeps the cursor at the end of the view and erases upwards from there, which wipes
    out the prompt of `input` or of a child process, and what the user is typing.

    Its console writes nowhere, and `render` returns the output. So the cursor is never hidden, and
    no mode of the terminal outlasts one write: there is nothing to restore, even after SIGKILL.
    """

    def __init__(self, *, color: bool) -> None:
        console = Console(
            file=io.StringIO(),
            width=_WIDEST,
            height=MOST_LINES,
            color_system="standard" if color else None,
            force_terminal=True,
            force_jupyter=False,
        )
        super().__init__(
            console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self.is_drawn = False
        self.start()

    def render(self, lines: Sequence[StyledText], frame: Sequence[Text]) -> str:
        """What to write so that `lines` are printed for good, and `frame` replaces the last one."""
        self.update(Group(*frame))
        # As segments, since `Text` would take seconds to lay out a backlog of 10,000 lines.
        spans = (span for line in lines for span in spans_of([*line, "\n"]))
        printed = Segments(Segment(text, Style.parse(style)) for text, style in spans)
        with self.console.capture() as output:
            self.console.print(printed, crop=False)
        return output.get()

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        """Erase the view before whatever is printed, and draw it again below the cursor."""
        rows = self.console.render_lines(self.get_renderable(), pad=False)
        erase = [Segment(_ERASE_BELOW)] if self.is_drawn else []
        self.is_drawn = bool(rows)
        return [Segments(erase), *renderables, Segments(_below_cursor(rows) if rows else [])]


def _below_cursor(rows: list[list[Segment]]) -> list[Segment]:
    leave = Segment(f"{_MAKE_ROOM * len(rows)}\x1b[{len(rows)}A{_LEAVE_CURSOR}")
    picture = (segment for row in rows for segment in (Segment("\r\n"), *row))
    return [leave, *picture, Segment(_RETURN_TO_CURSOR)]


def in_color(text: StyledText) -> str:
    """The text for a terminal that shows styles."""
    styled = ((part, Style.parse(style)) for part, style in spans_of(text))
    return "".join(style.render(part, color_system=ColorSystem.STANDARD) for part, style in styled)


def draw_frame(board: Board, columns: int, lines: int) -> list[Text]:
    """A picture of what is running, which fits a terminal of this size with room to spare above."""
    rows = list(board.rows.values())
    width, room = min(columns - 1, _WIDEST), min(MOST_LINES, lines - 2) - 1
    if not rows or room < 1:
        return []
    count = len(rows) if len(rows) <= room else room - 1
    shown = heapq.nsmallest(count, rows, key=lambda row: row.place)
    agents = (row for row in shown if isinstance(row, AgentRow))
    titles = max((cell_len(_indent(row) + row.title) for row in agents), default=0)
    frame = [_draw_row(row, width, titles) for row in shown]
    if hidden := len(rows) - count:
        frame.append(Text(f"… and {hidden} more", "dim"))
    return [_fit(line, width) for line in (*frame, Text(board.totals(), "bold"))]


def _draw_row(row: BoardRow, width: int, title_width: int) -> Text:
    indent, figures = _indent(row), f"{duration(row.seconds):>7}"
    label = _draw_label(row.label, width // 3)
    if isinstance(row, AgentRow):
        spinner = _SPINNER.frames[int(time.monotonic() * 10) % len(_SPINNER.frames)]
        title = _fit(Text(row.title), title_width - len(indent))
        line = Text.assemble(indent, (spinner, "cyan"), " ", title, label)
        if width >= _NARROWEST_WITH_PROMPTS:
            figures = f"{tokens(row.conversation.usage):>14}{figures}"
            room = width - line.cell_len - len(figures)
            line.append(_fit(Text(f"  {row.prompt}", "dim"), room * 2 // 5))
        line.append(f"  {row.activity}", "yellow")
    else:
        line = Text.assemble(indent, row.mark, " ", (row.title, "bold"))
        line = _fit(line, width - len(figures) - label.cell_len, pad=False).append(label)
    return _fit(line, width - len(figures)).append(figures, "dim")


def _draw_label(label: Whereabouts, cells: int) -> Text:
    """The job and the stages share the room, so that a long one cannot push out the other."""
    if label.job and label.stages:
        job = _fit(Text(label.job), max(cells // 2, cells - cell_len(label.stages)), pad=False)
        stages = _fit(Text(label.stages), cells - job.cell_len, pad=False)
        return Text(*Whereabouts(job.plain, stages.plain).suffix)
    return Text(*Whereabouts(_fit(Text(label.job or label.stages), cells, pad=False).plain).suffix)


def _indent(row: BoardRow) -> str:
    return "  " * min(len(row.place) - 1, 6)


def _fit(text: Text, cells: int, *, pad: bool = True) -> Text:
    text.truncate(max(cells, 1), overflow="ellipsis", pad=pad)
    return text
