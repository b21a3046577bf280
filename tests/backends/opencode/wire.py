"""OpenCode's events, with the fields that version 1.19.5 gives them."""

MAIN = "ses_main"
TOKENS = {"input": 10, "output": 2, "reasoning": 1, "cache": {"read": 4, "write": 5}}


def event(kind, session=MAIN, **properties):
    return {"type": kind, "properties": {"sessionID": session, **properties}}


def prompted(session=MAIN, **info):
    return event("message.updated", session, info={"id": "msg_user", "role": "user", **info})


def reply(info, status=200):
    return {"type": "orca.reply", "status": status, "body": {"info": info, "parts": []}}


def retrying(reason, session=MAIN, **status):
    return event("session.status", session, status={"type": "retry", "message": reason, **status})


def api_error(status, **data):
    return {"name": "APIError", "data": {"message": "no", "statusCode": status, **data}}


class Response:
    """One assistant message. Each method adds to `events`."""

    def __init__(self, id, session=MAIN, **info):
        self.session = session
        self.info = {"id": id, "role": "assistant", "time": {"created": 1}, **info}
        self.events = [event("message.updated", session, info=self.info)]
        self.part("step-start")

    def then(self, *events):
        self.events += events
        return self

    def part(self, kind, id=None, **fields):
        id = id or self._next_id()
        part = {"id": id, "messageID": self.info["id"], "type": kind, **fields}
        return self.then(event("message.part.updated", self.session, part=part))

    def says(self, *pieces, kind="text"):
        id = self._next_id()
        self.part(kind, id, text="")
        for piece in pieces:
            delta = {"messageID": self.info["id"], "partID": id, "field": "text", "delta": piece}
            self.then(event("message.part.delta", self.session, **delta))
        return self.part(kind, id, text="".join(pieces))

    def tool(self, name, status, input, **state):
        state = {"status": status, "input": input, **state}
        return self.part("tool", tool=name, callID=f"call_{self.info['id']}", state=state)

    def calls(self, name, input, status="completed", **state):
        self.tool(name, "pending", {}).tool(name, "running", input).tool(name, "running", input)
        return self.tool(name, status, input, **state).ends("tool-calls")

    def ends(self, finish="stop", cost=0.5, **info):
        if finish is not None:
            self.part("step-finish", reason=finish, tokens=TOKENS, cost=cost)
            info["finish"] = finish
        self.info = {**self.info, "time": {"created": 1, "completed": 2}, **info}
        return self.then(event("message.updated", self.session, info=self.info))

    def _next_id(self):
        return f"prt_{self.info['id']}_{len(self.events)}"


def compaction(*, overflow=False):
    part = {
        "id": "prt_compaction",
        "messageID": "msg_x",
        "type": "compaction",
        "overflow": overflow,
    }
    return event("message.part.updated", part=part)
