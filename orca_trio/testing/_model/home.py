"""A throwaway home and environment that point each CLI at the scripted model alone."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import attrs
import trio

from ..._tasks import in_thread

_MODELS = ("scripted", "scripted-alt")
_PROVIDER = "scripted"
_KEY = "placeholder"
_CONTEXT_TOKENS = 1_000_000  # a prompt of a megabyte must not set off compaction
_OUTPUT_TOKENS = 64_000

# Gemini CLI and Qwen Code, which is a fork of it, have these settings in common.
_NO_REPORTS_OR_UPDATES = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
}

_GIT_NAME = "Scripted Model"
_GIT_EMAIL = "scripted@example.invalid"


@attrs.frozen
class HomeSetup:
    """The arguments of `ScriptedModel` that change how the CLIs are configured."""

    subscription: bool
    chat_completions: bool


def variables(url: str, setup: HomeSetup) -> dict[str, str]:
    return {
        "CLAUDE_CODE_OAUTH_TOKEN" if setup.subscription else "ANTHROPIC_API_KEY": _KEY,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_MODEL": _MODELS[0],
        "CLAUDE_CODE_ALWAYS_ENABLE_EFFORT": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(_CONTEXT_TOKENS),
        "COPILOT_AUTO_UPDATE": "false",
        "COPILOT_MODEL": _MODELS[0],
        "COPILOT_OFFLINE": "true",  # turns its telemetry off too
        "COPILOT_PROVIDER_API_KEY": _KEY,
        "COPILOT_PROVIDER_BASE_URL": f"{url}/v1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
        "GOOGLE_GEMINI_BASE_URL": url,
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "PI_OFFLINE": "1",
        "PI_SKIP_VERSION_CHECK": "1",
        "PI_TELEMETRY": "0",
        "SCRIPTED_API_KEY": _KEY,
    }


def config_files(url: str, home: Path, setup: HomeSetup) -> dict[Path, str]:
    catalog = home / ".codex/scripted-models.json"
    documents = {
        home / ".claude/settings.json": {},
        catalog: {"models": [_codex_model(name) for name in _MODELS]},
        home / ".config/opencode/opencode.json": _opencode(url, setup.chat_completions),
        home / ".gemini/settings.json": _gemini(),
        home / ".qwen/settings.json": _qwen(url),
        home / ".pi/agent/models.json": _pi_models(url, setup.chat_completions),
        home / ".pi/agent/settings.json": {
            "defaultProvider": _PROVIDER,
            "defaultModel": _MODELS[0],
        },
    }
    files = {path: json.dumps(document, indent=2) + "\n" for path, document in documents.items()}
    files[home / ".codex/config.toml"] = _codex(url, catalog)
    # Only Gemini CLI needs this key. In the environment, it would make Pi offer Google's models.
    files[home / ".env"] = f"GEMINI_API_KEY={_KEY}\n"
    return files


def placeholder_files(home: Path) -> dict[Path, str]:
    """OpenCode installs its plugin package from npm on first start, unless it seems to be there."""
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    folder = home / ".config/opencode"
    return {folder / "package-lock.json": json.dumps(lock), folder / "node_modules/.keep": ""}


def _codex(url: str, catalog: Path) -> str:
    return f"""\
model = "{_MODELS[0]}"
model_provider = "{_PROVIDER}"
model_catalog_json = {json.dumps(str(catalog), ensure_ascii=False)}
check_for_update_on_startup = false

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false

[model_providers.{_PROVIDER}]
name = "{_PROVIDER}"
base_url = "{url}/v1"
env_key = "SCRIPTED_API_KEY"
wire_api = "responses"
"""


def _codex_model(name: str) -> dict[str, Any]:
    # Codex offers `apply_patch` only to a model that its catalog describes.
    efforts = ("low", "medium", "high", "xhigh")
    return {
        "slug": name,
        "display_name": name,
        "description": "A scripted model.",
        "base_instructions": "You are a coding agent.",
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "context_window": _CONTEXT_TOKENS,
        "default_reasoning_level": "medium",
        "supported_reasoning_levels": [{"effort": e, "description": e} for e in efforts],
        "input_modalities": ["text", "image"],
        "experimental_supported_tools": [],
        "priority": _MODELS.index(name),
        "support_verbosity": False,
        "supported_in_api": True,
        "truncation_policy": {"mode": "tokens", "limit": 10_000},
        "visibility": "list",
    }


def _opencode(url: str, chat: bool) -> dict[str, Any]:
    model = {
        "attachment": True,
        "reasoning": True,
        "modalities": {"input": ["text", "image"], "output": ["text"]},
        "cost": {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75},
        "limit": {"context": _CONTEXT_TOKENS, "output": _OUTPUT_TOKENS},
        "variants": {
            effort: {"reasoningEffort" if chat else "effort": effort}
            for effort in ("low", "medium", "high", "max")
        },
    }
    provider = {
        # Both packages are bundled, so nothing is installed.
        "npm": "@ai-sdk/openai-compatible" if chat else "@ai-sdk/anthropic",
        "options": {"baseURL": f"{url}/v1", "apiKey": _KEY},
        "models": dict.fromkeys(_MODELS, model),
    }
    return {
        "$schema": "https://opencode.ai/config.json",  # OpenCode rewrites a file that lacks this
        "model": f"{_PROVIDER}/{_MODELS[0]}",
        "autoupdate": False,
        "share": "disabled",
        "enabled_providers": [_PROVIDER],
        "provider": {_PROVIDER: provider},
    }


def _pi_models(url: str, chat: bool) -> dict[str, Any]:
    model = {
        "reasoning": True,
        "input": ["text", "image"],
        "cost": {"input": 3, "output": 15, "cacheRead": 0.3, "cacheWrite": 3.75},
        "contextWindow": _CONTEXT_TOKENS,
        "maxTokens": _OUTPUT_TOKENS,
        "compat": {"sendSessionAffinityHeaders": True},  # tells its conversations apart
    }
    provider = {
        "api": "openai-completions" if chat else "anthropic-messages",
        "apiKey": _KEY,
        "baseUrl": f"{url}/v1" if chat else url,
        "models": [{"id": name, **model} for name in _MODELS],
    }
    return {"providers": {_PROVIDER: provider}}


def _gemini() -> dict[str, Any]:
    return {
        **_NO_REPORTS_OR_UPDATES,
        "model": {"name": _MODELS[0]},  # without one, it asks a model which model to ask
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    }


def _qwen(url: str) -> dict[str, Any]:
    models = [
        {
            "id": name,
            "baseUrl": f"{url}/v1",
            "envKey": "SCRIPTED_API_KEY",
            "generationConfig": {
                "contextWindowSize": _CONTEXT_TOKENS,
                "modalities": {"image": True},
            },
        }
        for name in _MODELS
    ]
    return {
        **_NO_REPORTS_OR_UPDATES,
        "$version": 4,  # Qwen Code rewrites a file that lacks this
        # Each of these would ask the model again after every turn.
        "memory": {"enableManagedAutoMemory": False},
        "ui": {"enableFollowupSuggestions": False},
        "model": {"name": _MODELS[0]},
        "modelProviders": {"openai": models},
        "security": {"auth": {"selectedType": "openai"}},
    }


@attrs.frozen
class Home:
    path: Path
    workdir: Path
    env: dict[str, str]
    config_files: tuple[Path, ...]


@asynccontextmanager
async def open_home(url: str, setup: HomeSetup) -> AsyncIterator[Home]:
    root = tempfile.TemporaryDirectory(
        prefix="orca-trio-", dir=_parent_folder(), ignore_cleanup_errors=True
    )
    try:
        yield await in_thread(_furnish, root.name, url, setup)
    finally:
        with trio.CancelScope(shield=True):
            await in_thread(root.cleanup)


def _parent_folder() -> str | None:
    # A sandbox leaves /tmp writable, which would hide a write outside the work folder.
    # Beneath the user's home, the CLIs would find that user's instructions in a parent folder.
    return "/var/tmp" if os.access("/var/tmp", os.W_OK | os.X_OK) else None


def _furnish(folder: str, url: str, setup: HomeSetup) -> Home:
    root = Path(folder).resolve()
    home, workdir, temp = root / "home", root / "work", root / "tmp"
    config = config_files(url, home, setup)
    for path, text in {**config, **placeholder_files(home)}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    temp.mkdir()
    _make_repository(workdir)
    env = {**_basic_variables(home, temp), **variables(url, setup)}
    return Home(home, workdir, env, tuple(config))


def _make_repository(workdir: Path) -> None:
    # Written directly: quicker than `git init`, and free of the host's templates and hooks.
    git = workdir / ".git"
    for folder in ("objects", "refs/heads", "refs/tags", "hooks", "info"):
        (git / folder).mkdir(parents=True)
    (git / "HEAD").write_text("ref: refs/heads/main\n")
    (git / "config").write_text("[core]\n\trepositoryformatversion = 0\n\tbare = false\n")


def _basic_variables(home: Path, temp: Path) -> dict[str, str]:
    return {
        "HOME": str(home),
        "TMPDIR": str(temp),
        "PATH": os.environ.get("PATH", os.defpath),
        "SHELL": shutil.which("bash") or "/bin/sh",
        "LANG": "C.UTF-8",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_AUTHOR_NAME": _GIT_NAME,
        "GIT_AUTHOR_EMAIL": _GIT_EMAIL,
        "GIT_COMMITTER_NAME": _GIT_NAME,
        "GIT_COMMITTER_EMAIL": _GIT_EMAIL,
    }
