"""The scripts through which Claude starts commands. They lie in the confinement's folder."""

from __future__ import annotations

import shlex
from pathlib import Path

from ..._sandbox.host import PLAIN_SHELL, real_bash
from ...adapter import Bounds, Confinement, RunOptions, write_private

_NO_PROFILE = "--noprofile --norc"
_EXPORTS_FILE = "shell/after-exports"
# A profile would bring back the secrets that it exports. Claude's snapshot of one is refused at
# once, as it would have to be written among those that the user's own sessions run unconfined.
_SHELL = """#!/bin/sh
case $2$3 in
"
"*claude-code-snapshot-started*) exit 1 ;;
esac
unset CLAUDE_CODE_SHELL CLAUDE_CODE_TMPDIR
case $CLAUDE_CODE_SHELL_PREFIX$1$2$3 in
-c*"
: && "*)
    [ "$2" = -l ] && shift
    set -- -c 'exec "$0" "$1"' {after_exports} "$2" ;;
esac
SHELL={bash} exec {confined} {options} "$@"
"""
# Claude starts the user's hooks and MCP servers in its configuration root, which is our stand-in.
# It puts this before those and before the agent's commands, which need only be passed on.
_PREFIX = """#!/bin/sh
unset CLAUDE_CODE_SHELL_PREFIX
[ "$CLAUDE_PROJECT_DIR" = {stand_in} ] || exec {run} "$1"
cd {cwd} && CLAUDE_PROJECT_DIR={cwd} exec /bin/sh -c "$1"
"""
# What hooks have written to CLAUDE_ENV_FILE comes first in each command line, so it runs after the
# sandbox has withheld secrets. They are dropped again once it has run, and it is passed on a file
# descriptor, since a command can read its own shell's arguments. This script runs confined.
_AFTER_EXPORTS = r"""#!/bin/sh
orca_exports=${{1%%'\builtin shopt -u extglob'*}}
orca_exports=${{orca_exports%'{{ '}}
case $orca_exports in
*"
: && ") ;;
*) exec "$SHELL" {options} -c "$1" ;;
esac
exec "$SHELL" {options} -c {cleaning}"${{1#"$orca_exports"}}" 9<<END
$orca_exports:
END
"""
_CLEANING = (
    'eval "$(command -p cat <&9)"; exec 9<&-; '
    "orca_secrets=$({list_secrets}) && unset -v $orca_secrets orca_secrets && "
)


def write_shell(options: RunOptions, confinement: Confinement) -> str:
    """Write the confined shell that Claude is to use, and return its path. This blocks."""
    bash = real_bash(options.environ)
    flags = "" if bash == PLAIN_SHELL else _NO_PROFILE
    cleaning = _CLEANING.format(list_secrets=shlex.join(confinement.list_secrets))
    script = _AFTER_EXPORTS.format(options=flags, cleaning=shlex.quote(cleaning))
    shell = _SHELL.format(
        after_exports=shlex.quote(write_private(confinement.folder / _EXPORTS_FILE, script)),
        bash=shlex.quote(bash),
        confined=shlex.quote(str(confinement.shell)),
        options=flags,
    )
    return write_private(confinement.folder / "shell/bash", shell)


def write_prefix(confinement: Confinement, stand_in: Path, bounds: Bounds) -> str:
    """Write the script that moves hooks from `stand_in` to `cwd`, and return its path."""
    after_exports = shlex.quote(str(confinement.folder / _EXPORTS_FILE))
    script = _PREFIX.format(
        stand_in=shlex.quote(str(stand_in)),
        cwd=shlex.quote(bounds.cwd),
        run=after_exports if bounds.confined else '"$SHELL" -c',
    )
    return write_private(confinement.folder / "prefix", script)
