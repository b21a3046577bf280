"""Seal, a sound adapter for an agent in memory, and others that each have one subtle fault.

`check_backend` passes them all. Each fault needs an order of events, a shape of text or a cut in
the output that only the state machine comes upon.
"""

import contextlib
import json
import math

import trio

from orca_trio import (
    Allow,
    ApprovalRequest,
    BackendFailed,
    Err,
    Ok,
    Started,
    TextDelta,
    ToolCall,
    ToolResult,
    Usage,
    UsageUpdate,
    UserMessage,
)
from orca_trio.adapter import (
    PROCESS_OPTIONS,
    AgentProcess,
    Backend,
    Program,
    Reply,
    TranslatingBackend,
    Translator,
)

PAUSE_SECONDS = 0.001


class SealAgent:
    """Acts like a CLI on a pipe: what it is told, and what it says, wait until they are read."""

    def __init__(self, scenario, sessions, nursery):
        self.scenario, self.sessions, self.nursery = scenario, sessions, nursery
        self.said, self.output = trio.open_memory_channel(math.inf)
        self.decide, self.decisions = trio.open_memory_channel(math.inf)
        self.messages = []
        self.work = trio.CancelScope()
        self.notes = {}  # where an adapter keeps what lasts as long as the transport

    def prompt(self, resume, asks):
        self.work = trio.CancelScope()
        self.nursery.start_soon(self.take_turn, self.work, resume, asks)

    def say(self, *message):
        self.said.send_nowait(message)

    async def take_turn(self, work, resume, asks):
        if resume is not None and resume not in self.sessions:
            return self.say("end", resume, "session_not_found")
        self.sessions.append(session := resume or f"seal-{len(self.sessions)}")
        self.say("session", session)
        failure = "model"
        with work:
            failure = await self.act(asks)
        return self.say("end", session, failure)

    async def act(self, asks):
        await self.make_request()
        if self.scenario.kind == "fail":
            return "model"
        if self.scenario.kind == "tool":
            self.say("call")
            self.say("tokens", Usage(100, 10))
            if asks:
                self.say("permit")
            refusal = await self.decisions.receive() if asks else None
            self.say("result", refusal)
            await self.make_request()
        for line in self.scenario.text.splitlines(keepends=True):
            self.say("text", line)
        await trio.sleep(math.inf if self.scenario.kind == "stall" else PAUSE_SECONDS)
        self.say("tokens", Usage(100, 10))
        return None

    async def make_request(self):
        await trio.sleep(PAUSE_SECONDS)
        while self.messages:
            self.say("taken", self.messages.pop(0))


class Seal(Backend):
    tag = "seal"
    supports = frozenset({"resume", "on_approval"})
    fixed_at_launch = frozenset()
    steers = True

    def __init__(self, scenario):
        super().__init__()
        self.scenario, self.sessions = scenario, []

    @classmethod
    def make(cls, scenario):
        return contextlib.nullcontext(cls(scenario))

    @contextlib.asynccontextmanager
    async def connect(self, options):
        async with trio.open_nursery() as nursery:
            yield SealAgent(self.scenario, self.sessions, nursery)
            nursery.cancel_scope.cancel()

    async def drive(self, turn):
        agent, state = turn.transport, self.new_state(turn)
        agent.prompt(self.session_for(turn), turn.options.approvals)
        turn.on_cleanup(lambda: self.interrupt(agent, state))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.deliver, turn)
                while "reply" not in state:
                    self.receive(turn, state, nursery, await agent.output.receive())
                nursery.cancel_scope.cancel()
        finally:
            self.withdraw(agent, state)
        return state["reply"]

    def new_state(self, turn):
        return {"text": [], "tokens": []}

    def session_for(self, turn):
        return turn.options.resume

    def receive(self, turn, state, nursery, message):
        match message:
            case "session", id:
                turn.emit(Started(id))
            case ("call",):
                turn.emit(ToolCall("1", "look", {}))
            case ("permit",):
                nursery.start_soon(self.ask, turn)
            case "result", refusal:
                turn.emit(ToolResult("1", refusal or "nothing", refusal is not None))
            case "taken", text:
                turn.emit(UserMessage(text))
            case "text", text:
                state["text"].append(text)
                turn.emit(TextDelta(text))
            case "tokens", usage:
                state["tokens"].append(usage)
                turn.emit(UsageUpdate(sum(state["tokens"], Usage())))
            case "end", id, None:
                state["reply"] = Ok(Reply("".join(state["text"]), session_id=id))
            case "end", _, kind:
                state["reply"] = Err(BackendFailed(self.tag, "seal has stopped", kind))

    async def ask(self, turn):
        decision = await turn.ask(ApprovalRequest("look", {}))
        turn.transport.decide.send_nowait(None if isinstance(decision, Allow) else decision.reason)

    async def deliver(self, turn):
        while True:
            texts = await turn.receive_messages()
            turn.transport.messages.extend(texts)

    def withdraw(self, agent, state):
        agent.messages.clear()

    async def interrupt(self, agent, state):
        if "reply" not in state:
            agent.work.cancel()
            while (await agent.output.receive())[0] != "end":
                pass
            with contextlib.suppress(trio.WouldBlock):
                agent.decisions.receive_nowait()


class KeepsACancelledTurnsText(Seal):
    """The session's buffer is emptied when a turn ends, and not when it is cancelled."""

    def receive(self, turn, state, nursery, message):
        if message[0] == "session":
            state["text"] = turn.transport.notes.setdefault(message[1], [])
        super().receive(turn, state, nursery, message)
        if message[0] == "end":
            state["text"].clear()


class KeepsACancelledTurnsTokens(Seal):
    """So is the transport's meter."""

    def new_state(self, turn):
        return {"text": [], "tokens": turn.transport.notes.setdefault("tokens", [])}

    def receive(self, turn, state, nursery, message):
        super().receive(turn, state, nursery, message)
        if message[0] == "end":
            state["tokens"].clear()


class StaysInACancelledSession(Seal):
    """It remembers the session for its interrupt, and forgets it only when a turn ends."""

    def session_for(self, turn):
        return turn.options.resume or turn.transport.notes.get("session")

    def receive(self, turn, state, nursery, message):
        if message[0] in ("session", "end"):
            turn.transport.notes["session"] = message[1] if message[0] == "session" else None
        super().receive(turn, state, nursery, message)


class AnswersAnApprovalLate(Seal):
    """It refuses an open request after the interrupt, when the agent has given up on it."""

    async def ask(self, turn):
        turn.transport.notes["is asking"] = True
        decision = await turn.ask(ApprovalRequest("look", {}))
        turn.transport.notes["is asking"] = False
        turn.transport.decide.send_nowait(None if isinstance(decision, Allow) else decision.reason)

    async def interrupt(self, agent, state):
        await super().interrupt(agent, state)
        if agent.notes.pop("is asking", False):
            agent.decide.send_nowait("the run was stopped")


class RemembersAnAllow(Seal):
    """A tool that was allowed once is allowed for as long as the transport lasts."""

    async def ask(self, turn):
        notes = turn.transport.notes
        decision = notes.get("allowed") or await turn.ask(ApprovalRequest("look", {}))
        notes["allowed"] = isinstance(decision, Allow) and decision
        turn.transport.decide.send_nowait(None if notes["allowed"] else decision.reason)


class LeavesAStaleReply(Seal):
    """It takes an agent that has said nothing to be idle, so the next run gets that reply."""

    async def interrupt(self, agent, state):
        if state["text"]:
            await super().interrupt(agent, state)


class LeavesAMessageBehind(Seal):
    """It withdraws what the agent has not taken only if the turn came to its end."""

    def withdraw(self, agent, state):
        if "reply" in state:
            agent.messages.clear()


class DeliversAMessageTwice(Seal):
    """It withdraws only on an interrupt, so a follow-up turn finds the message still queued."""

    def withdraw(self, agent, state):
        if "reply" not in state:
            agent.messages.clear()


class DropsBlankLines(Seal):
    """It takes a delta of nothing but white space for a keep-alive."""

    def receive(self, turn, state, nursery, message):
        if message[0] != "text" or message[1].strip():
            super().receive(turn, state, nursery, message)


class TakesAnAnswerForAnError(Seal):
    """It goes by the wording, since its agent once reported failures as text."""

    def receive(self, turn, state, nursery, message):
        if message[0] == "end" and any(line.startswith("Error:") for line in state["text"]):
            message = ("end", message[1], "model")
        super().receive(turn, state, nursery, message)


# A shell starts many times faster than Python, and the machine starts it often.
WALRUS = """
while read -r line; do
    case $line in
        *prompt*) printf '\\342\\227\\217 working\\n' >&2; printf '%s\\n' "$@" ;;
        *) echo '{"end": null}'; exit ;;
    esac
done
"""


class WalrusTranslator(Translator):
    def feed(self, message):
        match message:
            case {"call": id}:
                self.call(id, "look", {})
                self.end_call(id, "nothing")
            case {"text": text}:
                self.events.append(TextDelta(text))
            case {"end": answer}:
                self.ended = True
                self.fail("walrus has stopped") if answer is None else self.succeed(answer)


class WalrusProcess(AgentProcess):
    async def drive(self, turn):
        feed = self.follow(turn, WalrusTranslator.for_turn(turn))
        self.send({"prompt": turn.prompt})
        return await feed.result()


class Walrus(TranslatingBackend):
    """A sound adapter for a real process."""

    tag = "walrus"
    translator = WalrusTranslator
    process = WalrusProcess
    supports = PROCESS_OPTIONS

    @classmethod
    def make(cls, scenario):
        text, end = {"text": scenario.text}, {"end": scenario.text}
        scripts = {
            "answer": [text, end],
            "tool": [{"call": "1"}, text, end],
            "fail": [{"end": None}],
            "stall": [text],
        }
        lines = [json.dumps(each, ensure_ascii=False) for each in scripts[scenario.kind]]
        return contextlib.nullcontext(cls(command=["sh", "-c", WALRUS, "walrus", *lines]))

    def connect(self, options):
        return self.process(Program("walrus", executable="walrus"), options).running()


class DecodesEachRead(Walrus):
    """It looks for a warning in the agent's log, one read at a time."""

    class process(WalrusProcess):
        def receive_stderr(self, data):
            super().receive_stderr(data)
            if "deprecated" in data.decode():
                self.retire("this version is deprecated")
