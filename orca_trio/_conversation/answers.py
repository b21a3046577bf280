"""Decides whether a turn's reply is the run's answer, or another turn must come first.

A reply is final once no message is owed and it fits the schema. An owed message brings a follow-up
turn, whose reply takes the place of this one. A reply that does not fit is repaired once.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from .._tasks import in_thread
from .._values.errors import AnyError, Err, Ok, Result, UnsupportedFeature
from .._values.outcomes import Reply
from .inbox import FOLLOW_UP_PROMPT
from .turn import Turn


async def final_answer(
    turn: Turn[Any],
    reply: Result[Reply, AnyError],
    session: Callable[[], str | None],
    take: Callable[[Turn[Any]], Awaitable[Result[Reply, AnyError]]],
) -> Result[tuple[str, Any], AnyError]:
    """The answer's text and its typed form.

    The caller must stop the run before its next checkpoint, or a message could be accepted that
    nobody will deliver.

    Args:
        turn: The run's first.
        reply: What that gave.
        session: Gives the context that a further turn would resume, if there is one.
        take: Has the backend answer a further turn.
    """
    schema, followed_up = turn.options.schema, None
    while isinstance(reply, Ok):
        answer = reply.ok_value
        if schema is None:
            checked: Result[Any, Any] = Ok(None)
        elif schema.is_slow_to_validate(answer):
            checked = await in_thread(schema.validate, answer)
        else:
            checked = schema.validate(answer)
        # Without the context, a further turn would have to do the work again, or make an answer up.
        session_id = session()
        if (owed := turn._inbox.first_owed) is not None:
            if session_id is None or owed is followed_up:
                reason = "the answer came from no agent that could be told of the message"
                return Err(UnsupportedFeature("send", reason))
            turn, followed_up = turn._next(FOLLOW_UP_PROMPT, session_id, is_repair=False), owed
        elif isinstance(checked, Ok):
            return Ok((answer.output, checked.ok_value))
        elif schema is None or turn.is_repair or session_id is None:
            return checked
        else:
            turn = turn._next(schema.repair_prompt(checked.err_value), session_id, is_repair=True)
        reply = await take(turn)
    return reply
