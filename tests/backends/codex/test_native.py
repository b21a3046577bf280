"""npm's launcher is skipped where it is recognised, and anything else on PATH runs as it is."""

import json
import os
import resource
import shlex
import sys

import pytest

from orca_trio import codex
from tests.backends.codex.test_server import ANSWER, FAKE, script
from tests.support import failure_of, result_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is skipped only on Linux")

MACHINE = os.uname().machine
PLATFORM = "codex-linux-" + {"x86_64": "x64", "aarch64": "arm64"}.get(MACHINE, MACHINE)
VENDOR = f"vendor/{MACHINE}-unknown-linux-musl"
LAYOUT = {"layoutVersion": 1, "version": "1.2.3", "entrypoint": "bin/codex"}
PNPM = "node_modules/.pnpm/@openai+codex@1.2.3"


def put(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)


class Install:
    """Its launcher says that it was run, and its binary notes its variables and is the fake."""

    def __init__(self, top, modules="node_modules", nested=False):
        self.top, self.package = top, top / modules / "@openai/codex"
        self.own = self.package / "node_modules/@openai" if nested else self.package.parent
        self.own /= PLATFORM
        self.launcher, self.binary = self.package / "bin/codex.js", self.own / VENDOR / "bin/codex"
        put(self.launcher, "#!/bin/sh\n# CODEX_MANAGED_PACKAGE_ROOT\necho as it is >&2; exit 3\n")
        put(self.package / "package.json", json.dumps({"version": "1.2.3"}))
        self.describe()
        fake = shlex.join([sys.executable, "-S", "-B", str(FAKE)])
        put(self.binary, f'#!/bin/sh\necho $$ > pid; export -p > seen; exec {fake} "$@"\n')
        (top / "bin").mkdir()
        (top / "bin/codex").symlink_to(self.launcher)

    def describe(self, **changes):
        put(self.own / VENDOR / "codex-package.json", json.dumps(LAYOUT | changes))

    def extend_launcher(self, line):
        put(self.launcher, f"{self.launcher.read_text()}{line}\n")

    def wrap(self):
        (self.top / "bin/codex").unlink()
        put(self.top / "bin/codex", f"#!/bin/sh\n# CODEX_MANAGED_PACKAGE_ROOT\n{self.launcher}\n")

    def backend(self, before="", **options):
        env = {"PATH": f"{before}{self.top}/bin", "LOG": str(self.top / "log")}
        env["CODEX_MANAGED_BY_VITE_PLUS"] = "1"
        return codex(cwd=self.top, env=env, inherit_env=False, **options)


@pytest.mark.parametrize(
    ("modules", "nested", "manager"),
    [
        ("lib/node_modules", True, "NPM"),
        ("node_modules", False, "NPM"),
        (".bun/install/global/node_modules", False, "BUN"),
        (f"{PNPM}/node_modules", False, "PNPM"),
    ],
)
async def test_the_binary_runs_with_what_the_launcher_would_set(tmp_path, modules, nested, manager):
    install = Install(tmp_path.resolve(), modules, nested)
    if manager == "PNPM":
        install.own.symlink_to(install.own.rename(tmp_path / "store"))
    assert result_of(await install.backend().run(script(*ANSWER))).output == "done"
    seen = {word for word in shlex.split((tmp_path / "seen").read_text()) if "MANAGED" in word}
    root = f"CODEX_MANAGED_PACKAGE_ROOT={install.package}"
    assert seen == {f"CODEX_MANAGED_BY_{manager}=1", root}


async def test_the_binary_may_open_as_many_files_as_under_node(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        async with Install(tmp_path).backend().session() as session:
            result_of(await session.run(script(*ANSWER)))
            pid = int((tmp_path / "pid").read_text())
            assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (hard, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


UNRECOGNISED = {
    "a wrapper script": Install.wrap,
    "a launcher that sets more": lambda it: it.extend_launcher("env.https_proxy = proxy"),
    "a launcher that changes PATH": lambda it: it.extend_launcher("{ ...env, PATH: more }"),
    "another version's binary": lambda it: it.describe(version="1.2.4"),
    "a later layout": lambda it: it.describe(layoutVersion=2),
    "an earlier layout": lambda it: (it.own / VENDOR / "codex-package.json").unlink(),
    "no platform package": lambda it: it.own.rename(it.top / "gone"),
    "a binary that cannot be run": lambda it: it.binary.chmod(0o644),
    "a broken manifest": lambda it: put(it.package / "package.json", "{"),
}


@pytest.mark.parametrize("change", UNRECOGNISED.values(), ids=UNRECOGNISED)
async def test_what_is_not_recognised_runs_as_it_is(tmp_path, change):
    change(install := Install(tmp_path))
    assert failure_of(await install.backend().run("x"), "launch").stderr == "as it is"


async def test_a_command_runs_as_it_is(tmp_path):
    outcome = await Install(tmp_path).backend(command="codex").run("x")
    assert failure_of(outcome, "launch").stderr == "as it is"


async def test_a_relative_entry_of_path_keeps_its_turn(tmp_path):
    put(tmp_path / "mine/codex", "#!/bin/sh\necho mine >&2; exit 3\n")
    outcome = await Install(tmp_path).backend(before="mine:").run("x")
    assert failure_of(outcome, "launch").stderr == "mine"


@pytest.mark.default_sandbox
@pytest.mark.parametrize(("options", "probes"), [({}, 1), ({"command": "codex"}, 2)])
async def test_a_sandbox_that_has_started_is_tried_again_only_behind_a_command(
    tmp_path, options, probes
):
    install = Install(tmp_path)
    put(install.launcher, install.binary.read_text())
    for _ in range(2):
        result_of(await install.backend(**options).run(script(*ANSWER)))
    assert (tmp_path / "log").read_text().count('"command/exec"') == probes
