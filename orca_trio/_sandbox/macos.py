"""The command line that confines a program on macOS, with Seatbelt. It has never been run there.

The profile allows everything, and then denies. Of the rules that match, the last wins, so they go
from the outermost path to the innermost. Paths are parameters, and so are never read as rules.
"""

from __future__ import annotations

from .bounds import Bounds
from .places import folders_above

PROGRAM = "/usr/bin/sandbox-exec"

_OPENING = (
    "(version 1)",
    "(allow default)",
    "(deny file-write*)",
    '(allow file-write* (literal "/dev/null") (literal "/dev/zero") (literal "/dev/tty")'
    ' (literal "/dev/ptmx") (literal "/dev/dtracehelper") (subpath "/dev/fd")'
    ' (regex #"^/dev/ttys[0-9]+$"))',
    # Through these, another program would act for the command, or hand it a password.
    *(f"(deny {operation})" for operation in ("appleevent-send", "lsopen", "job-creation")),
    '(deny mach-lookup (global-name "com.apple.SecurityServer") (global-name "com.apple.secd")'
    ' (global-name "com.apple.security.keychaind"))',
)
_READABLE = "(allow file-read* (subpath {0}))"
_WRITABLE = "(allow file-read* file-write* (subpath {0}))"
_PROTECTED = "(deny file-write* (subpath {0}))"
_HIDDEN = "(deny file-read* file-write* (subpath {0}))"
_PINNED = "(deny file-write-unlink (literal {0}))"
_OWN_SOCKETS = (
    "(allow network-bind (local unix-socket (subpath {0})))",
    "(allow network-outbound (remote unix-socket (subpath {0})))",
)


def prefix(bounds: Bounds) -> list[str]:
    """What goes before a program's own command line."""
    rules = [(bounds.cwd, _READABLE), *((path, _WRITABLE) for path in bounds.writable)]
    rules += [(path, _PROTECTED) for path in bounds.protected]
    rules += [(path, _HIDDEN) for path in bounds.hidden]
    rules.sort(key=lambda rule: len(rule[0]))
    rules += [(path, _PROTECTED) for path in bounds.locked]
    # Rules go by name, so renaming a folder above a hidden file would uncover it.
    movable = folders_above((*bounds.hidden, *bounds.locked), bounds.writable) - {"/"}
    rules += [(folder, _PINNED) for folder in sorted(movable)]
    opening = list(_OPENING)
    if bounds.network is False:
        opening.append("(deny network*)")
        rules += [(path, rule) for path in bounds.writable for rule in _OWN_SOCKETS]
    names = {path: f"P{n}" for n, path in enumerate(dict.fromkeys(path for path, _ in rules))}
    lines = (rule.format(f'(param "{names[path]}")') for path, rule in rules)
    values = (f"-D{name}={path}" for path, name in names.items())
    return [PROGRAM, "-p", "\n".join([*opening, *lines]), *values, "--"]
