"""Runs in front of each confined command: applies a plan to itself, and becomes the command.

Its compiled code is handed to a bare `python -I -S`, and each import would be paid for by every
command. So it uses only the modules that `os`, `signal` and `ctypes` are built on. Importing a
Landlock library takes several times as long as all of this.

The host makes every decision, and this only carries the plan out. It looks at the disk again each
time, since Landlock's rules hold on to files, not names. If any step fails, the command is not run.
"""

import _ctypes
import _signal  # type: ignore[import-not-found]
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FAILED = 127
COMPLAINT = "orca_trio's sandbox cannot start "

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_PR_GET_SECCOMP, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 21, 22, 38
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _NO_DEVICES, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 4, 32, 0x1000, 0x4000, 0x80000
_INERT = _READ_ONLY | _NO_DEVICES | 2 | 8  # nor set-user-id, nor programs
_KIND, _FOLDER, _FILE = 0o170000, 0o040000, 0o100000
# What root needs to work with files and ports. The rest would let it read other processes' memory.
_ORDINARY_CAPABILITIES = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7, 10))


class _Long(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "l"


class _Int(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "i"


class _Pointer(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "z"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO
    _restype_ = _Int


class _Libc:
    def __init__(self) -> None:
        self._handle = _ctypes.dlopen(None)  # type: ignore[arg-type]
        self._functions: dict[str, _Function] = {}

    def call(self, name: str, *arguments: int | bytes | None) -> int:
        if name not in self._functions:
            self._functions[name] = _Function((name, self))  # type: ignore[arg-type]
        values = [_Long(each) if type(each) is int else each for each in arguments]
        if (result := self._functions[name](*values)) < 0:
            number = _ctypes.get_errno()
            raise OSError(number, f"{name}: {posix.strerror(number)}")
        return int(result)


def landlock_version() -> int:
    """The version of Landlock's interface in this kernel. Raises `OSError` if it has none."""
    return _Libc().call("syscall", _CREATE_RULESET, None, 0, 1)


def require_seccomp() -> None:
    """Raise `OSError` unless this kernel can filter system calls."""
    _Libc().call("prctl", _PR_GET_SECCOMP, 0, 0, 0, 0)


def launch(
    plan: "dict[str, Any]", argv: list[str], find_secrets: "Callable[[dict[str, str]], set[str]]"
) -> None:
    """Become the program in `argv`, confined. If that fails, say why and exit with `FAILED`."""
    try:
        environ = _environment(plan, find_secrets)
        if "linux" in plan:
            _confine(_Libc(), plan["linux"])
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python has set them to be ignored
            _signal.signal(number, _signal.SIG_DFL)
        command = [*plan["prefix"], _find(argv[0], environ), *argv[1:]]
        posix.execve(command[0], command if plan["prefix"] else argv, environ)
    except OSError as error:
        sys.stderr.write(f"{COMPLAINT}{argv[0]!r}: {error.strerror}\n")
        sys.exit(FAILED)


def print_withheld(
    plan: "dict[str, Any]", find_secrets: "Callable[[dict[str, str]], set[str]]"
) -> None:
    """Print the names of the variables of this process that `launch` would not pass on."""
    posix.write(1, b" ".join(posix.environ.keys() - _environment(plan, find_secrets).keys()))


def _environment(
    plan: "dict[str, Any]", find_secrets: "Callable[[dict[str, str]], set[str]]"
) -> dict[bytes, bytes]:
    environ = {name: v for name, v in posix.environ.items() if name not in plan["unset_env"]}
    if plan["pass_env"] is not None:
        as_text = {k.decode("latin-1"): v.decode("latin-1") for k, v in environ.items()}
        for name in {name.encode("latin-1") for name in find_secrets(as_text)} - plan["pass_env"]:
            del environ[name]
    return {**environ, **plan["set_env"]}


def _find(program: str, environ: dict[bytes, bytes]) -> bytes:
    name = program.encode(sys.getfilesystemencoding(), "surrogateescape")
    folders = environ.get(b"PATH", b"/bin:/usr/bin").split(b":")
    for path in [name] if b"/" in name else [(folder or b".") + b"/" + name for folder in folders]:
        if posix.access(path, posix.X_OK) and _kind(path) == _FILE:
            return path
    raise OSError(2, "it was not found, or is not executable")


def _confine(libc: _Libc, plan: "dict[str, Any]") -> None:
    masked, locked = ([path for path in plan[key] if _kind(path)] for key in ("masked", "locked"))
    if masked or locked:
        _enter_own_mounts(libc)
        for path in filter(_kind, plan["unlocked"]):  # a mount of its own escapes the lock above it
            libc.call("mount", path, path, None, _BIND, None)
        _lock(libc, locked)
        _mask(libc, masked, plan["pinned"], plan["spare"])
    ruleset = libc.call("syscall", _CREATE_RULESET, plan["handled"], len(plan["handled"]), 0)
    _add_rules(_Rules(libc, ruleset, plan["for_files"]), plan)
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    posix.close(ruleset)
    _drop_capabilities(libc)
    if program := plan["filter"]:
        address = bytes(_Pointer(program))
        header = _pack(len(program) // 8, len(address)) + address
        libc.call("prctl", _PR_SET_SECCOMP, 2, header, 0, 0)


class _Rules:
    """A Landlock ruleset that is being filled. It can only allow."""

    def __init__(self, libc: _Libc, ruleset: int, for_files: int) -> None:
        self._libc = libc
        self._ruleset = ruleset
        self._for_files = for_files

    def allow(self, path: bytes, rights: int) -> None:
        """A rule on a link gives nothing, so none can be planted to widen the next command's."""
        try:
            descriptor = posix.open(path, posix.O_PATH | posix.O_NOFOLLOW)
        except OSError:
            return
        self.allow_open(descriptor, rights)
        posix.close(descriptor)

    def allow_open(self, descriptor: int, rights: int) -> None:
        if rights & ~self._for_files and _kind(descriptor) != _FOLDER:
            rights &= self._for_files
        rule = _pack(rights, 8) + _pack(descriptor, 4)
        try:  # noqa: SIM105  # `contextlib` is an import
            self._libc.call("syscall", _ADD_RULE, self._ruleset, 1, rule, 0)
        except OSError:  # some kinds of file take no rules, and so stay out of reach
            pass

    def allow_around(self, path: bytes, hidden: list[bytes], rights: int) -> None:
        """Allow all that is in a folder but the hidden, by allowing each of their neighbours."""
        inside = path.rstrip(b"/") + b"/"
        if not (within := [each for each in hidden if each.startswith(inside)]):
            self.allow(path, rights)
            return
        on_the_way = {each[len(inside) :].partition(b"/")[0] for each in within}
        for name in set(_names_in(path)) - on_the_way:
            self.allow(inside + name, rights)
        for name in on_the_way:
            if inside + name not in within:
                self.allow_around(inside + name, within, rights)


def _add_rules(rules: _Rules, plan: "dict[str, Any]") -> None:
    hidden = [path for path in plan["hidden"] if posix.access(path, posix.F_OK)]
    for folder in plan["readable"]:
        rules.allow_around(folder, hidden, plan["to_read"])
    for path, rights in plan["rules"]:
        rules.allow(path, rights)
    for stream in (1, 2):  # so that `> /dev/stderr` works where a CLI collects output in a file
        if _kind(stream) == _FILE:
            rules.allow_open(stream, plan["for_files"])


def _enter_own_mounts(libc: _Libc) -> None:
    user, group = posix.geteuid(), posix.getegid()
    try:
        libc.call("unshare", _NEW_MOUNTS)
    except PermissionError:
        libc.call("unshare", _NEW_USERS | _NEW_MOUNTS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    libc.call("mount", None, b"/", None, _RECURSIVE | _SLAVE, None)  # keep ours to ourselves


def _lock(libc: _Libc, paths: list[bytes]) -> None:
    """Mount each over itself, read-only. A user namespace may not drop a mount's other limits."""
    for path in paths:
        limits = posix.statvfs(path).f_flag & _INERT | _READ_ONLY
        libc.call("mount", path, path, None, _BIND | _RECURSIVE, None)
        libc.call("mount", None, path, None, _REMOUNT | _BIND | limits, None)
    if paths:
        posix.chdir(posix.getcwdb())  # it would still be the writable folder beneath the mount


def _mask(libc: _Libc, paths: list[bytes], pinned: list[bytes], spare: bytes) -> None:
    """Cover what is hidden inside a writable folder, which Landlock has no rule for."""
    for path in paths:
        if _kind(path) == _FOLDER:
            libc.call("mount", b"none", path, b"tmpfs", _INERT, b"mode=0")
        else:
            libc.call("mount", b"/dev/null", path, None, _BIND, None)
            libc.call("mount", None, path, None, _REMOUNT | _BIND | _INERT, None)
    # Renaming a folder above would take the hidden file to where the next command does not look. A
    # folder cannot be renamed while something is mounted on it, even through a second view of it.
    for folder in pinned:
        if _kind(folder) == _FOLDER:
            libc.call("mount", folder, spare, None, _BIND | _RECURSIVE, None)
            libc.call("mount", b"none", spare, b"tmpfs", _INERT, b"mode=0")


def _drop_capabilities(libc: _Libc) -> None:
    # C writes to these two, so they must not be constants that Python shares.
    header, sets = _pack(0x20080522, 4) + bytes(4), bytes(24)
    libc.call("capget", header, sets)
    kept = _pack(int.from_bytes(sets[4:8], sys.byteorder) & _ORDINARY_CAPABILITIES, 4)
    libc.call("capset", header, kept + kept + bytes(16))


def _names_in(folder: bytes) -> list[bytes]:
    try:
        return posix.listdir(folder)
    except OSError:
        return []


def _kind(file: bytes | int) -> int:
    try:
        return posix.stat(file).st_mode & _KIND
    except OSError:
        return 0


def _pack(number: int, size: int) -> bytes:
    return number.to_bytes(size, sys.byteorder)
