"""Credentials stay out of errors, notices and logs, however they are quoted or cut."""

import json
import time
from urllib.parse import quote, quote_plus

import pytest

from orca_trio import BackendFailed, Notice, UnsupportedFeature, command
from orca_trio._logs import log_error, redact
from orca_trio._process.lines import Tail
from orca_trio._values.redaction import end_of
from orca_trio.adapter import describe_failure
from orca_trio.testing import FakeBackend, FakeClaude, Fault
from tests.support import collect, failure_of

KEY = "Zq7made0up4Key9for1Tests8only3Xw"
AWKWARD = "pa\"ss/wo+rd é'\\&42"
PEM = f"-----BEGIN PRIVATE KEY-----\n{KEY}{KEY}\n{KEY[::-1]}==\n-----END PRIVATE KEY-----"


def shows_part_of(secret, text, size=6):
    return any(secret[at : at + size] in text for at in range(len(secret) - size + 1))


@pytest.mark.parametrize(
    ("value", "quoted"),
    [
        (f" {KEY}\r\n", KEY),
        (f"{KEY}\n# a comment\n", KEY),
        (f"{KEY}\n# a comment\n", f"{KEY}\n# a comment"),
        (f"'{KEY}'", KEY),
        (f"Bearer {KEY}", KEY),
        (f"other0key0000000000,{KEY}", KEY),
        (KEY, KEY[:20]),
        (KEY, KEY[-20:]),
        *((AWKWARD, spell(AWKWARD)) for spell in (quote, quote_plus)),
        (AWKWARD, quote(AWKWARD, safe="")),
        (AWKWARD, json.dumps(AWKWARD)[1:-1]),
        (AWKWARD, json.dumps(AWKWARD, ensure_ascii=False)[1:-1]),
        (AWKWARD, repr(AWKWARD)[1:-1]),
        ("postgres://ann:p%40ss%20word@db/app", "p@ss word"),
    ],
)
def test_a_variables_value_is_found_in_any_spelling(value, quoted):
    assert redact(f"bad ({quoted}), sorry", {"MY_KEY": value}) == "bad (<MY_KEY>), sorry"


@pytest.mark.parametrize(
    "name", ["OPENAIKEY", "apiKeyProd", "GITHUB_OAUTH", "TOKENS", "DB_PASS", "API_KEY #2"]
)
def test_names_that_are_secret(name):
    assert redact("a plain-value", {name: "plain-value"}) == f"a <{name}>"


@pytest.mark.parametrize(
    "name", ["GIT_AUTHOR_NAME", "KEYBOARD_LAYOUT", "TOKENIZERS_HOME", "GIT_CONFIG_KEY_0", "PWD"]
)
def test_names_that_are_not(name):
    assert redact("a plain-value", {name: "plain-value"}) == "a plain-value"


@pytest.mark.parametrize(
    "line",
    [
        '"apiKey": "@" oops',
        '{\\"api_key\\":\\"@\\"}',
        "experimental_bearer_token = '@'",
        '"key": "@"',
        '"apiKey":\n  "@"',
        '"apiKey" "@"',
        "unknown flag --api-key @",
        "Incorrect API key provided: @.",
        "'Bearer @' is no header value",
        "Cookie: @",
        r"https:\/\/ann:@@host.invalid",
        "password: @",
        "export MY_TOKEN=@",
        "Authorization: Bearer @",
        "//registry.invalid/:_authToken=@",
        "GET /v1?api_key=@&page=2",
        "cannot reach https://ann:@@host.invalid/path",
        "cannot reach https://@@host.invalid/path",
    ],
)
def test_a_key_that_is_in_no_variable_is_found_by_what_surrounds_it(line):
    clean = line.replace("@", "<redacted>", 1)
    assert redact(line.replace("@", KEY, 1), {}) == clean == redact(clean, {})


@pytest.mark.parametrize(
    "text",
    [f"sk-{KEY}", f"ghp_{KEY}", PEM, json.dumps(PEM), f"redis://:a@{KEY}@host.invalid"],
)
def test_or_by_its_own_look(text):
    assert not shows_part_of(KEY, clean := redact(f"refused: {text}", {}))
    assert not shows_part_of(KEY[::-1], clean)


@pytest.mark.parametrize(
    "text",
    [
        "password authentication failed on development-server",
        'postgres knows no {"model": "some-model-20250101"}',
        "private_key: ed25519.Ed25519PrivateKey = getpass('Password: ', stream=None)",
        "no key 0123456789abcdef0123 is in the cache",
        "Unexpected token: 'identifier'",
        "token = fetch_token_v2(user); connect(password=password)",
        "cannot read the private key: /home/ann/keys/id_ed25519",
        '"apiKey": "{env:MY_KEY}", "api_key": "$MY_KEY", "secret": "is required"',
        "http://localhost:4873/@scope/name ssh://git@host.invalid/a",
        "task-0123456789abcdefghijklmnop in /home/ann/keys",
    ],
)
def test_ordinary_text_is_left_alone(text):
    environ = {
        "A_KEY": "development-password",
        "B_CREDENTIALS": "/home/ann/keys/b.json",
        "DATABASE_URL": "postgres://postgres:postgres@localhost",
        "SETTINGS": f'{{"model": "some-model-20250101", "apiKey": "{KEY}"}}',
    }
    assert redact(text, environ) == text


def test_no_cut_of_ours_leaves_a_part_of_a_key_that_is_in_no_variable():
    line = f'"apiKey": "{KEY}",\n'
    for cut in range(len(line)):
        tail, text = Tail(len(line) + 100 - cut), line + "and so on\n" * 10
        tail.feed(text.encode())
        message = describe_failure("t", " ".rjust(4000 - cut, "x") + line * 2).message
        for left in (tail.quotable(), end_of(text, len(text) - cut), message):
            assert not shows_part_of(KEY, redact(left, {})), cut


async def test_a_key_across_the_start_of_a_tail():
    noise = Fault.write(f"{KEY} {'. ' * 4090}the end".encode(), stderr=True)
    outcome = await FakeClaude(noise, Fault.exit(1), sandbox=False).run("go")
    assert failure_of(outcome, "crashed").stderr.startswith(". . ")
    for kept in (7, 20):
        failed = await command().run(
            ["sh", "-c", 'printf "$A_KEY"; exit 1'], env={"A_KEY": KEY}, max_output=kept
        )
        assert failed.err_value.stdout.endswith(" cut]\n<A_KEY>")


@pytest.mark.parametrize("kind", [BackendFailed, UnsupportedFeature])
async def test_notices_errors_and_logs_share_it(kind, caplog):
    text, env = f"{KEY} at https://ann:hunter2@host.invalid", {"MY_KEY": f"{KEY}\nsecond line"}
    clean = "<MY_KEY> at https://ann:<redacted>@host.invalid"
    events, outcome = await collect(FakeBackend([Notice(text), kind("a", text)], env=env), "go")
    log_error("it broke", OSError(text), env)
    assert Notice(clean) in events
    assert outcome.error == kind("a", clean)
    assert clean in caplog.text
    assert KEY not in caplog.text


@pytest.mark.parametrize(
    "unit", ["key=", 'token:"', "://a:", "sk-", "-eyJ", "PRIVATE KEY-----", "a", KEY[:13], KEY]
)
def test_the_cost_grows_no_faster_than_the_text(unit):
    text, began = unit * (200_000 // len(unit)), time.process_time()
    redact(text, {"A_KEY": KEY, "B_KEY": "a" * 3000 + "b"})
    assert time.process_time() - began < 2  # a search that starts over would take minutes
