"""What `orca-trio doctor` says of logins, with stand-ins that write to their folders as CLIs do."""

import os
from unittest import mock

import pytest
import trio

from orca_trio._cli import main
from orca_trio._cli.logins import examine_login

KEY = "placeholder-key"
FOLDERS = {
    "claude": "${CLAUDE_CONFIG_DIR:-$HOME}",
    "codex": "${CODEX_HOME:-$HOME}",
    "opencode": "${XDG_DATA_HOME:-$HOME}",
    "pi": "${PI_CODING_AGENT_DIR:-$HOME}",
}
ANSWERS = {
    "claude": ("""echo '{"loggedIn": true}'""", """echo '{"loggedIn": false}'; exit 1"""),
    "codex": ("exit 9", "exit 9"),
    "opencode": ("echo 0 credentials; echo 1 environment variable", "echo 0 credentials"),
    "pi": ("echo 'provider  model'", "echo No models available."),
}
CUSTOM = 'model_provider = "own"\n[model_providers.own]\n'


@pytest.fixture
def home(machine):
    for name, (yes, no) in ANSWERS.items():
        script = f'touch "{FOLDERS[name]}/written"; echo 1.0.0 "$API_KEY"\n'
        script += '[ "$1" = --version ] && exit\n'
        machine.install(name, script + f'if [ "$API_KEY" ]; then {yes}; else {no}; fi')
    with mock.patch.dict(os.environ, machine.env, clear=True):
        yield machine.folder


@pytest.mark.parametrize(
    ("name", "file", "content", "verdict"),
    [
        ("claude", ".claude/.credentials.json", '{"claudeAiOauth": {"a": "KEY"}}', "found in /"),
        ("claude", ".claude/.credentials.json", '{"mcpOAuth": {"a": "KEY"}}', "none found"),
        ("claude", ".claude/.credentials.json", '{"KEY', "is damaged"),
        ("claude", ".claude.json", '{"primaryApiKey": "KEY"}', "found in /"),
        ("claude", ".claude/settings.json", '{"apiKeyHelper": "echo KEY"}', "found in /"),
        ("claude", ".claude/settings.json", '{"env": {"API_KEY": "KEY"}}', "in the environment"),
        ("claude", ".claude/settings.json", '{"env": {"=": "KEY", "A": "\\u0000"}}', "none found"),
        ("codex", ".codex/auth.json", '{"OPENAI_API_KEY": "KEY"}', "found in /"),
        ("codex", ".codex/auth.json", '{"auth_mode": "apikey", "tokens": null}', "none found"),
        ("codex", ".codex/auth.json/x", "", "cannot be read"),
        ("codex", ".codex/config.toml", CUSTOM + 'env_key = "KEY"', "none found"),
        ("codex", ".codex/config.toml", CUSTOM + 'env_key = "HOME"', "in the environment"),
        ("codex", ".codex/config.toml", CUSTOM, "left to the provider"),
        ("codex", ".codex/config.toml", CUSTOM + "requires_openai_auth = true", "none found"),
        ("codex", ".codex/config.toml", 'cli_auth_credentials_store = "keyring"', "unknown"),
        ("codex", ".codex/config.toml", "KEY =", "is damaged"),
        ("opencode", ".local/share/opencode/auth.json", '{"a": {"key": "KEY"}}', "found in /"),
        ("opencode", ".config/opencode/opencode.jsonc", '// a\n{"apiKey": "KEY",}', "found in /"),
        ("opencode", ".config/opencode/opencode.jsonc", '  // "apiKey": "KEY"', "none found"),
        ("opencode", ".config/opencode/opencode.json", '{"apiKey": "{env:UNSET}"}', "none found"),
        ("pi", ".pi/agent/auth.json", '{"a": {"key": "KEY"}}', "found in /"),
        ("pi", ".pi/agent/auth.json", "{}", "none found"),
        ("pi", ".pi/agent/models.json", '{"apiKey": "$UNSET"}', "none found"),
        (
            "pi",
            ".pi/agent/models.json",
            '{"a": {"apiKey": "$UNSET"}, "apiKey": "KEY"}',
            "found in /",
        ),
    ],
)
def test_a_saved_login(home, name, file, content, verdict):
    (home / file).parent.mkdir(parents=True, exist_ok=True)
    (home / file).write_text(content.replace('"KEY', f'"{KEY}'))
    _, told = trio.run(examine_login, name, str(home / "bin" / name))
    assert verdict in told
    assert KEY not in told


@pytest.mark.parametrize(("key", "found"), [("", 0), (KEY, 3)])
def test_doctor_prints_no_key_and_leaves_the_home_alone(home, capsys, key, found):
    os.environ["API_KEY"] = key
    before = sorted(home.rglob("*"))
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert (shown.count("login: found"), shown.count("login: none found")) == (found, 4 - found)
    assert KEY not in shown
    assert sorted(home.rglob("*")) == before


def test_a_cli_that_needs_its_usual_folders_is_not_called_broken(home, machine, capsys):
    machine.install("opencode", '[ -z "$XDG_DATA_HOME" ] && echo 99.0.0')
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert "opencode 99.0.0" in shown
    assert "login: unknown, as `opencode auth list` gave no clear answer" in shown
