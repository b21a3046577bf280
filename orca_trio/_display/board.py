"""What is running now, and the lines that tell what has happened.

A board is an observer of the stream of records. A record of a start adds a row, and a record of an
end removes it and queues a line. A row's place in the tree comes from its record's path alone.

Records arrive on the event loop, so the board only takes notes. The painter's thread reads them
without a lock: it copies a container in one call, and a frame that is slightly stale is soon
replaced.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from .._conversation.conversation import Conversation
from .._conversation.records import (
    CycleEnded,
    DoneAgain,
    LoopStopped,
    Record,
    RunEnded,
    RunEvents,
    RunStarted,
    Section,
    SectionStarted,
    StageEnded,
    StopReason,
)
from .._values.errors import BackendFailed, OrcaError
from .._values.events import (
    Event,
    Notice,
    Retrying,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolResult,
    UserMessage,
)
from .._values.outcomes import Cancelled, Failed, Outcome, Usage
from .text import (
    BAD,
    CYCLE,
    GOOD,
    NEUTRAL,
    STAGE,
    WARNING,
    StyledPart,
    StyledText,
    joined,
    one_line,
    spending,
)

_MOST_WAITING_LINES = 10_000
_LONGEST_NAME = 40
_MOST_SECTIONS = 3
_STAGE_MARKS = {"done": GOOD, "skipped": NEUTRAL, "failed": BAD}


@attrs.frozen
class Whereabouts:
    """The job and the stages that something is in, as harmless text. Either may be empty."""

    job: str = ""
    stages: str = ""

    @classmethod
    def of(cls, job: str | None, path: Sequence[Section] = ()) -> Whereabouts:
        """Of a long path, the innermost stages are kept."""
        stages = _spell(path[-_MOST_SECTIONS:], _LONGEST_NAME)
        is_cut = len(path) > _MOST_SECTIONS
        return cls(one_line(job or "", _LONGEST_NAME), f"…/{stages}" if is_cut else stages)

    @property
    def suffix(self) -> StyledPart:
        """For the end of a line, such as `[nightly: build/2]`."""
        words = ": ".join(filter(None, (self.job, self.stages)))
        return f"  [{words}]" if words else "", "dim"


@attrs.define(eq=False)
class BoardRow:
    """A stage or a cycle, while it runs."""

    place: tuple[int, ...]
    """The serial numbers of what it is inside, then its own. Sorting by it gives the tree."""
    mark: StyledPart
    title: str
    began: float = attrs.field(factory=time.monotonic, kw_only=True)
    within: Whereabouts = attrs.field(default=Whereabouts(), kw_only=True)
    """For lines, which stand alone."""
    label: Whereabouts = attrs.field(default=Whereabouts(), kw_only=True)
    """For the live view: the part of `within` that the rows above this one do not show."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


@attrs.define(eq=False)
class AgentRow(BoardRow):
    """A run, while it runs."""

    conversation: Conversation[Any]
    number: int
    prompt: str
    cwd: Path
    doing: str = "starting"
    open_calls: dict[str, str] = attrs.Factory(dict)

    def retitle(self) -> None:
        """Name the backend that has the run, which a fallback changes."""
        self.title = f"{one_line(self.conversation.backend, 20)} #{self.number}"

    @property
    def activity(self) -> str:
        """The newest tool call that is still open, or else what it is doing."""
        if self.conversation.signal.aborted:
            return "stopping"
        return [self.doing, *self.open_calls.values()][-1]


class Board:
    """Keeps what the display shows. Without `endings`, telling how runs end is the caller's job."""

    def __init__(self, *, endings: bool = True, live: bool = True) -> None:
        self.live = live
        """Whether a live view shows what is running, so that lines need not."""
        self.rows: dict[object, BoardRow] = {}
        self._endings = endings
        self._crowded = False
        self._agents: dict[Conversation[Any], AgentRow] = {}
        self._outcomes: Counter[str] = Counter()
        self._spent = Usage()
        self._began = time.monotonic()
        self._serials = itertools.count()
        self._agent_numbers = itertools.count(1)
        self._lines: deque[StyledText] = deque()
        self._lines_lost = 0

    @property
    def has_lines(self) -> bool:
        """Whether any are waiting to be taken."""
        return bool(self._lines)

    def take_lines(self) -> list[StyledText]:
        """The lines since the last call."""
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if lost := self._lines_lost:
            self._lines_lost -= lost
            lines.append((WARNING, f" {lost} lines of progress came too fast to be shown"))
        return lines

    def totals(self) -> str:
        """How many agents there are, and what all of them have used."""
        running = list(self._agents)
        usage = sum((run.usage for run in running if run.usage is not None), self._spent)
        ended = self._outcomes
        counts = {
            "running": len(running),
            "done": ended["success"],
            "failed": ended["failed"],
            "cancelled": ended["cancelled"],
        }
        agents = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
        return joined([agents and f"agents: {agents}", spending(self._seconds, usage)])

    def sum_up(self) -> None:
        """Add the totals as a last line, unless one agent's own line has said it all."""
        if self._outcomes.total() + len(self._agents) > 1:
            self._tell((self.totals(), "bold"))

    def __call__(self, record: Record) -> None:
        match record.what:
            case RunEvents(conversation, events):
                self._on_events(conversation, events)
            case RunStarted() as started:
                self._on_run_start(record, started)
            case RunEnded(conversation):
                self._on_run_end(conversation)
            case SectionStarted():
                self._enter(record)
            case StageEnded(ending, error):
                self._leave(record.path[-1], _STAGE_MARKS[ending], ending + _cause(error))
            case CycleEnded(None):
                self._leave(record.path[-1], BAD, "did not finish")
            case CycleEnded(remaining):
                self._leave(record.path[-1], CYCLE, f"ended, {remaining:g} left")
            case LoopStopped(name, reason, iterations):
                within = Whereabouts.of(record.job, record.path)
                self._on_loop_stop(name, reason, iterations, within)
            case DoneAgain(name, reason):
                line = f" {one_line(name)} is done again: {one_line(reason, 400)}"
                self._tell(WARNING, line, Whereabouts.of(record.job).suffix)

    def _on_run_start(self, record: Record, started: RunStarted) -> None:
        conversation, prompt = started.conversation, one_line(started.prompt)
        place, number = self._next_place(record.path), next(self._agent_numbers)
        agent = AgentRow(place, STAGE, "", conversation, number, prompt, started.options.cwd)
        agent.retitle()
        self._agents[conversation] = agent
        self._add(conversation, agent, record, record.path)
        if not self.live:
            self._tell(STAGE, f" {agent.title} started: {agent.prompt}", agent.within.suffix)

    def _on_events(self, conversation: Conversation[Any], events: Sequence[Event]) -> None:
        agent = self._agents[conversation]
        if agent.doing.startswith("retry"):
            agent.retitle()
        for event in events:
            if type(event) is TextDelta:
                agent.doing = "writing"
            elif type(event) is ThinkingDelta:
                agent.doing = "thinking"
            else:
                self._note(agent, event)

    def _on_run_end(self, conversation: Conversation[Any]) -> None:
        agent, outcome = self._agents[conversation], conversation.outcome
        assert outcome is not None
        agent.retitle()
        if self._endings and (isinstance(outcome, Failed) or self._tells_details):
            mark, verdict = describe_outcome(outcome)
            spent = (spending(agent.seconds, outcome.usage), "dim")
            self._tell(
                mark, f" {agent.title} {one_line(verdict, 400)}  ", spent, agent.within.suffix
            )
        del self.rows[conversation], self._agents[conversation]
        self._outcomes[outcome.type] += 1
        self._spent += outcome.usage or Usage()

    def _on_loop_stop(
        self, loop: str, reason: StopReason | None, iterations: int, within: Whereabouts
    ) -> None:
        mark = GOOD if reason == "converged" else BAD
        cycles = f"{iterations} cycle{'' if iterations == 1 else 's'}"
        self._tell(
            mark, f" {one_line(loop)} stopped after {cycles}: {reason or 'failed'}", within.suffix
        )

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _note(self, agent: AgentRow, event: Event) -> None:
        if agent.doing == "starting" and not isinstance(event, Notice):
            agent.doing = "waiting"
        match event:
            case ToolCall():
                agent.open_calls[event.id] = call = _describe_call(event, agent.cwd)
                if self._tells_details:
                    self._tell("  ", (agent.title, "dim"), f" {call}", agent.within.suffix)
            case ToolResult():
                agent.open_calls.pop(event.id, None)
                agent.doing = "waiting"
            case Retrying(attempt, message):
                agent.doing = f"retry {attempt}"
                if event.parent_id is None:  # what a failed attempt left open will never end
                    agent.open_calls.clear()
                self._tell(
                    WARNING,
                    f" {agent.title} retry {attempt}: {one_line(message)}",
                    agent.within.suffix,
                )
            case UserMessage(text) if self._tells_details:
                self._tell(
                    "  ", (agent.title, "dim"), f" is told: {one_line(text)}", agent.within.suffix
                )
            case Notice(message) if self._tells_details:
                self._tell(WARNING, f" {agent.title} {one_line(message)}", agent.within.suffix)

    @property
    def _tells_details(self) -> bool:
        # Above a live view, the history of a lone agent is useful, and that of a crowd is noise.
        return not self.live or not self._crowded

    def _add(self, key: object, row: BoardRow, record: Record, stages: Sequence[Section]) -> None:
        """Show a row. `stages` are the sections around it that its title does not name."""
        above = [self.rows[section] for section in record.path if section in self.rows]
        row.label = row.within = Whereabouts.of(record.job, stages)
        if above:
            row.label = Whereabouts(
                "" if above[-1].within.job == row.within.job else row.within.job
            )
        self._crowded = bool(self.rows)
        self.rows[key] = row

    def _next_place(self, path: Sequence[Section]) -> tuple[int, ...]:
        outer = (self.rows[section].place[-1] for section in path if section in self.rows)
        return (*outer, next(self._serials))

    def _enter(self, record: Record) -> None:
        *outer, section = record.path
        if section.iteration is None:
            mark, title, outer = STAGE, _spell(record.path), []
        else:
            mark, title = CYCLE, f"{one_line(section.name)} cycle {section.iteration}"
        row = BoardRow(self._next_place(record.path), mark, title)
        self._add(section, row, record, outer)
        if not self.live:
            self._tell(mark, f" {title} started", row.within.suffix)

    def _leave(self, section: Section, mark: StyledPart, ending: str) -> None:
        row = self.rows.pop(section)
        spent = (spending(row.seconds, None), "dim")
        self._tell(mark, f" {row.title} {ending}  ", spent, row.within.suffix)

    def _tell(self, *line: str | StyledPart) -> None:
        if len(self._lines) < _MOST_WAITING_LINES:
            self._lines.append(line)
        else:
            self._lines_lost += 1


def describe_outcome(outcome: Outcome[Any]) -> tuple[StyledPart, str]:
    """A mark, and words that the caller must pass through `harmless` or `one_line`."""
    if isinstance(outcome, Failed):
        return BAD, f"failed: {outcome.error}"
    if isinstance(outcome, Cancelled):
        return NEUTRAL, f"cancelled: {outcome.reason}" if outcome.reason else "cancelled"
    return GOOD, "done"


def _cause(error: object) -> str:
    """Why a stage failed, unless a run or a loop has told that, or a traceback will."""
    is_news = isinstance(error, str | OrcaError) and not isinstance(error, BackendFailed)
    return f": {one_line(str(error), 400)}" if is_news else ""


def _describe_call(call: ToolCall, cwd: Path) -> str:
    """The tool's name with its command or its paths, or else with its first argument."""
    paths = (path.relative_to(cwd) if path.is_relative_to(cwd) else path for path in call.paths)
    texts = (value for value in call.input.values() if isinstance(value, str))
    subject = call.command or ", ".join(map(str, paths)) or next(texts, "")
    return f"{one_line(call.name, 40)} {one_line(subject)}".rstrip()


def _spell(path: Sequence[Section], longest_name: int = 200) -> str:
    """Such as `build/repair/2`, for the second cycle of a loop in a stage."""
    parts = (part for each in path for part in (each.name, each.iteration) if part)
    return "/".join(_both_ends(str(part), longest_name) for part in parts)


def _both_ends(name: str, limit: int) -> str:
    """A name on one short line. Paths, which often name stages, differ at the end."""
    if len(name) <= limit:
        return one_line(name, limit)
    start = limit // 4
    return one_line(name, start) + one_line(name[start - limit :], limit)
