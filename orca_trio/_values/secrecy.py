"""Tells which environment variables hold secrets.

This runs before every confined command, so it imports nothing: `re` alone would double that cost.
"""

_ANYWHERE = ("SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "AUTHORIZATION", "ASKPASS")
_ENDINGS = ("TOKEN", "APIKEY", "ACCESSKEY", "PRIVATEKEY", "LICENSEKEY", "COOKIE", "COOKIES")
_WORDS = frozenset(
    {"KEY", "KEYS", "AUTH", "PASS", "PWD", "PAT", "JWT", "BEARER", "CREDS", "DSN", "HEADERS"}
)
# These count wherever they are in a name, as in OPENAIKEY, unless the value is too short for a key.
_HINTS = ("KEY", "TOKEN", "AUTH", "PASSW", "HEADERS", "COOKIE")
_SHORTEST_KEY = 8
_ORDINARY_WORDS = (
    *("AUTHOR", "TOKENIZ", "COOKIECUTTER", "KEYBOARD", "KEYBIND", "KEYMAP", "KEYWORD", "KEYRING"),
    *("KEYCHAIN", "KEYCLOAK", "KEYSTONE", "KEYSPACE", "KEYSERVER", "HOTKEY", "MONKEY", "TURKEY"),
    *("VALKEY", "HOCKEY", "DONKEY"),
)
_PREFIXES = ("OP_SESSION", "BW_SESSION")
_SUFFIXES = ("WEBHOOK", "WEBHOOK_URL", "_TOKENS")
_AGENT_SOCKETS = frozenset(
    {"SSH_AUTH_SOCK", "SSH_AGENT_PID", "GPG_AGENT_INFO", "GNOME_KEYRING_CONTROL"}
    | {"DBUS_SESSION_BUS_ADDRESS"}
)
_IN_A_VALUE = (
    *("private key-----", "password=", ";pwd=", "accountkey=", "token=", "authorization:"),
    *('"apikey"', '"api_key"', '"password"', '"token"', '"secret"', '"private_key"'),
)
# Git refuses to start if a part of its numbered settings is missing, so they stand or go together.
_GIT_SETTINGS = ("GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_", "GIT_CONFIG_VALUE_")


def secret_variables(environ: dict[str, str]) -> set[str]:
    """The names of those that are named like a secret, hold one, or lead to an agent's socket."""
    of_git = {name for name in environ if name.startswith(_GIT_SETTINGS)}
    found = {
        name
        for name, value in environ.items()
        if (name not in of_git and _is_named_like_a_secret(name.upper(), value))
        or _holds_a_secret(value.lower())
    }
    return found | of_git if found & of_git else found


def _is_named_like_a_secret(name: str, value: str) -> bool:
    if name == "PWD" or (name.endswith("_TOKENS") and value.isdigit()):  # a limit on a model
        return False
    if name in _AGENT_SOCKETS or name.startswith(_PREFIXES) or name.endswith(_SUFFIXES):
        return True
    for part in _ANYWHERE:
        if part in name:
            return True
    for word in name.replace("-", "_").replace(".", "_").replace(":", "_").split("_"):
        if (word := word.rstrip("0123456789")) in _WORDS or word.endswith(_ENDINGS):
            return True
    return len(value) >= _SHORTEST_KEY and _hints_at_a_secret(name)


def _hints_at_a_secret(name: str) -> bool:
    for word in _ORDINARY_WORDS:
        name = name.replace(word, "_")
    return any(map(name.__contains__, _HINTS))


def _holds_a_secret(value: str) -> bool:
    for sign in _IN_A_VALUE:
        if sign in value:
            return True
    return "://" in value and any(map(_has_a_password, value.split("://")[1:]))


def _has_a_password(after_scheme: str) -> bool:
    """A long user name counts too, since that is where forges take their tokens."""
    login, at, _ = after_scheme.partition(" ")[0].partition("@")
    user, colon, password = login.partition(":")
    if not at or "/" in user:
        return False
    if colon:  # a password may hold a slash, but so may what follows a port
        return not ("/" in password and password.partition("/")[0].isdigit())
    return len(user) >= 20
