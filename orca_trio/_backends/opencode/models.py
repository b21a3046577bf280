"""Chooses a turn's model, and checks what OpenCode would otherwise drop without a word."""

from __future__ import annotations

from typing import Any

from ..._conversation.options import RunOptions
from ..._values.errors import BackendFailed, UnsupportedFeature
from ..._wire.decoding import dig, listed, mapping
from ..._wire.failures import describe_failure
from .api import TAG
from .instances import Instance
from .sessions import create_session

_MODELS_SHOWN = 10


async def choose_model(instance: Instance, options: RunOptions) -> dict[str, Any]:
    """The `model` and `variant` of a prompt."""
    if (name := options.model or await _default(instance, options)) is None:
        return {}
    provider, id, model = await _look_up(instance, name)
    variants = mapping(dig(model, "variants"))
    if options.effort is not None and options.effort not in variants:
        offered = f"these variants: {', '.join(variants)}" if variants else "no variants"
        raise UnsupportedFeature("effort", f"{name} has {offered}; {options.effort!r} is not one")
    if options.images and dig(model, "capabilities", "input", "image") is False:
        raise UnsupportedFeature("images", f"OpenCode knows {name} as a model that takes none")
    variant = {} if options.effort is None else {"variant": options.effort}
    return {"model": {"providerID": provider, "modelID": id}, **variant}


async def _default(instance: Instance, options: RunOptions) -> str | None:
    needs_checks = options.effort is not None or bool(options.images)
    # Unless it is told otherwise, a session keeps the model that its last turn chose.
    if not needs_checks and options.resume is None:
        return None
    config = await instance.setting("/config")
    agent = str(dig(config, "default_agent") or "build")
    if isinstance(name := dig(config, "agent", agent, "model") or dig(config, "model"), str):
        return name
    return await _opencodes_own_choice(instance) if needs_checks else None


async def _opencodes_own_choice(instance: Instance) -> str:
    # No request names it, but a message is stamped with it even if the model is never called.
    path = f"/session/{await create_session(instance, 'Which model is the default?')}"
    message = await instance.call("POST", f"{path}/message", {"noReply": True, "parts": []})
    await instance.call("DELETE", path)
    model = dig(message, "info", "model")
    return f"{dig(model, 'providerID')}/{dig(model, 'modelID')}"


async def _look_up(instance: Instance, name: str) -> tuple[str, str, Any]:
    known = [
        (str(dig(provider, "id")), id, model)
        for provider in listed(dig(await instance.setting("/config/providers"), "providers"))
        if isinstance(models := dig(provider, "models"), dict)
        for id, model in models.items()
    ]
    matches = [entry for entry in known if f"{entry[0]}/{entry[1]}" == name]
    matches = matches or [entry for entry in known if entry[1] == name]
    if len(matches) == 1:
        return matches[0]
    provider = name.partition("/")[0]
    if not matches and await _lacks_credentials(instance, provider):
        raise describe_failure(TAG, f"opencode has no credentials for {provider}", kind="auth")
    near = matches or [entry for entry in known if entry[0] == provider] or known
    names = ", ".join(f"{entry[0]}/{entry[1]}" for entry in near[:_MODELS_SHOWN]) or "none"
    problem = "is offered by several providers" if matches else "was not found"
    message = f"the model {name!r} {problem}; `opencode models` lists the choices ({names})"
    raise BackendFailed(TAG, message, "model", status=404)


async def _lacks_credentials(instance: Instance, provider: str) -> bool:
    catalog = await instance.call("GET", "/provider")
    exists = any(dig(entry, "id") == provider for entry in listed(dig(catalog, "all")))
    return exists and provider not in listed(dig(catalog, "connected"))
