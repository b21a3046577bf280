"""Chooses a turn's model and effort, and checks what Codex would otherwise not honour."""

from __future__ import annotations

from typing import Any

from ..._conversation.options import RunOptions
from ..._values.errors import UnsupportedFeature
from ..._wire.decoding import dig, listed, string
from .threads import Ask, Thread, read_settings


async def choose_model(ask: Ask, thread: Thread, options: RunOptions) -> dict[str, Any]:
    """The `model` and `effort` of a turn, where they are to change."""
    given = {"model": options.model, "effort": options.effort}
    choice = {name: value for name, value in given.items() if value is not None}
    lapsed = thread.overridden - choice.keys()
    if not (lapsed or options.effort or options.images):
        return choice
    models = listed(dig(await ask("model/list", {"includeHidden": True}), "data"))
    if lapsed:
        defaults = _defaults(models, await read_settings(ask, options), options.model)
        choice |= {name: defaults[name] for name in lapsed}
    _require_capable(_described(models, choice.get("model") or thread.model), options)
    return choice


def _defaults(models: list[Any], settings: object, chosen: str | None) -> dict[str, Any]:
    usual = next((dig(each, "model") for each in models if dig(each, "isDefault")), None)
    model = chosen or dig(settings, "model") or usual
    effort = dig(_described(models, model), "defaultReasoningEffort")
    return {"model": model, "effort": dig(settings, "model_reasoning_effort") or effort}


def _described(models: list[Any], name: object) -> object:
    return next((each for each in models if dig(each, "model") == name), None)


def _require_capable(model: object, options: RunOptions) -> None:
    """Of a model that Codex does not list, only its provider can judge."""
    name, inputs = dig(model, "model"), listed(dig(model, "inputModalities"))
    offered = listed(dig(model, "supportedReasoningEfforts"))
    levels = [string(dig(level, "reasoningEffort")) for level in offered]
    if levels and options.effort not in (None, *levels):
        reason = f"{name} has these levels: {', '.join(levels)}; {options.effort!r} is not one"
        raise UnsupportedFeature("effort", reason)
    if inputs and options.images and "image" not in inputs:
        raise UnsupportedFeature("images", f"Codex lists {name} as a model that takes none")
