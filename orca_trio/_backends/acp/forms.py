"""Answers `elicitation/create`: each field of the agent's form is one `Question`."""

from __future__ import annotations

import math
from typing import Any

from ...adapter import Feed, Notice, Question, Turn, dig, listed, mapping, string

ELICITATION = "elicitation/create"
CANCELLED = {"action": "cancel"}
NO_HANDLER = "there is nobody to ask; set on_question"

_DECLINED = {"action": "decline"}
_OWN_WORDS = "_custom"  # ends the name of a field that takes other text in place of a choice


async def fill_in(params: object, feed: Feed[Any]) -> dict[str, Any]:
    """The response to one request. It is declined, with a `Notice`, unless every answer fits."""
    turn, message = feed.turn, string(dig(params, "message"))
    fields = mapping(dig(params, "requestedSchema", "properties"))
    if dig(params, "mode") not in (None, "form"):
        refuse_question(turn, message, "it is no form")
        return _DECLINED
    if not fields:  # it only asks for consent
        agreed = await _ask(turn, message, {"type": "boolean"}, takes_any_text=False)
        return {"action": "accept", "content": {}} if agreed else _DECLINED
    spares = {name + _OWN_WORDS for name in fields} & fields.keys()
    content = {}
    for name in (name for name in fields if name not in spares):
        field, has_spare = mapping(fields[name]), name + _OWN_WORDS in spares
        text = _wording(params, name, field, is_alone=len(fields) - len(spares) == 1)
        if (value := await _ask(turn, text, field, takes_any_text=has_spare)) is None:
            return _DECLINED
        is_own_words = isinstance(value, str) and value not in _choices(field).values()
        content[name + _OWN_WORDS if has_spare and is_own_words else name] = value
    return {"action": "accept", "content": content}


def is_same_answer(label: object, answer: str) -> bool:
    """Whether an answer names a choice, in any case."""
    return string(label).strip().casefold() == answer.strip().casefold()


def refuse_question(turn: Turn[Any], text: str, problem: str) -> None:
    """Say why a question went unanswered, unless that is because the run is stopping."""
    if not turn.signal.aborted:
        turn.emit(Notice(f"the question {text!r} was refused: {problem}"))


async def _ask(turn: Turn[Any], text: str, field: dict[str, Any], *, takes_any_text: bool) -> Any:
    """The field's value, or None."""
    if (said := await turn.ask(Question(text, _choices(field)))) is None:
        refuse_question(turn, text, NO_HANDLER)
        return None
    if (value := _value_of(said, field)) is None and not takes_any_text:
        refuse_question(turn, text, f"the agent's form does not take {said!r}")
        return None
    return said if value is None else value


def _wording(params: object, name: str, field: dict[str, Any], *, is_alone: bool) -> str:
    message, description = string(dig(params, "message")), string(field.get("description"))
    if description and dig(params, "toolCallId"):
        # The message is then a set phrase. Qwen Code lists the choices after the question.
        first = next(iter(_choices(field).values()), None)
        return description.partition(f"\n{first}: ")[0] if first else description
    detail = description or ("" if is_alone else string(field.get("title")) or name)
    return "\n".join(filter(None, (message, detail)))


def _choices(field: dict[str, Any]) -> dict[str, Any]:
    """The value for each label."""
    if field.get("type") == "boolean":
        return {"yes": True, "no": False}
    schema = mapping(field.get("items")) or field
    titled = [*listed(schema.get("oneOf")), *listed(schema.get("anyOf"))]
    pairs = [(dig(each, "title") or dig(each, "const"), dig(each, "const")) for each in titled]
    pairs += [(value, value) for value in listed(schema.get("enum"))]
    return {str(label): value for label, value in pairs}


def _value_of(said: str, field: dict[str, Any]) -> Any:
    """What the answer means for this field, or None if it does not fit."""
    if choices := _choices(field):
        if field.get("type") != "array":
            return _chosen(said, choices)
        parts = [said] if _chosen(said, choices) is not None else said.split(",")
        values = [_chosen(part, choices) for part in parts]
        return None if None in values else values
    if field.get("type") not in ("number", "integer"):
        return said
    try:
        number = int(said) if field["type"] == "integer" else float(said)
        return number if math.isfinite(number) else None
    except (ValueError, OverflowError):
        return None


def _chosen(said: str, choices: dict[str, Any]) -> Any:
    alike = (value for label, value in choices.items() if is_same_answer(label, said))
    return choices.get(said, next(alike, None))
