"""Every check. Plain `nox` needs no Node; `agents` and `bench` run the real CLIs."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests", "wheel"]
nox.options.reuse_venv = "yes"

PYPROJECT = nox.project.load_toml("pyproject.toml")
CODE = ["orca_trio", "tests", "benchmarks", "noxfile.py"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "orca-trio")
CORES = min(os.cpu_count() or 1, 4)
EXECUTABLES = "node_modules/.bin"
OLDEST_NODE = (22, 19)
PINS = (
    "from orca_trio._backends.selection import PROGRAMS\n"
    "for p in PROGRAMS.values(): print(p.executable, f'{p.package}@{p.tested_version}')"
)
# These have no backend of their own, and are tested through `acp()`.
ACP_PINS = {
    "gemini": "@google/gemini-cli@0.72.0",
    "copilot": "@github/copilot@1.0.102",
    "qwen": "@qwen-code/qwen-code@0.35.1",
}


def install(session, *groups):
    session.install("-e", ".", *nox.project.dependency_groups(PYPROJECT, *groups))


@nox.session
def lint(session):
    """Formatting, ruff and flake8-async, on all the code."""
    session.install(*nox.project.dependency_groups(PYPROJECT, "lint"))
    session.run("ruff", "format", "--check", *CODE)
    session.run("ruff", "check", *CODE)
    files = [file for path in map(Path, CODE) for file in path.rglob("*.py")]
    files = [str(file) for file in files if b"async def" in file.read_bytes()]
    # What ruff lacks: unshielded cleanup, a swallowed Cancelled, and a yield inside a scope.
    checks = "ASYNC101,ASYNC102,ASYNC103,ASYNC104,ASYNC111,ASYNC121,ASYNC125"

    def check(share):
        session.run("flake8-async", f"--enable={checks}", *files[share::CORES], log=False)

    with ThreadPoolExecutor() as pool:  # it is slow, and uses one core
        list(pool.map(check, range(CORES)))


@nox.session
def types(session):
    """mypy, strict, on the source."""
    install(session, "types")
    session.run("mypy")


@nox.session
def tests(session):
    """All that needs no agent CLI, and the manual's code. `--hypothesis-profile=long` is deeper."""
    install(session, "test")
    # Many tests wait for a process, so one more worker than there are cores keeps those busy.
    session.run("pytest", f"--numprocesses={CORES + 1}", "--dist=worksteal", *session.posargs)


@nox.session
def docs(session):
    """Just the code in the README and the manual."""
    install(session, "test")
    session.run("pytest", "tests/docs", *session.posargs)


@nox.session(reuse_venv=False)
def wheel(session):
    """The built wheel alone, outside the checkout, runs the demo and gives users their types."""
    session.install(".")
    session.chdir(session.create_tmp())
    session.run("orca-trio", "demo")
    shipped = "import orca_trio, pathlib; print(*pathlib.Path(*orca_trio.__path__).rglob('*'))"
    installed = session.run("python", "-c", shipped, silent=True)
    for data in [Path("orca_trio/py.typed"), *Path(__file__).parent.glob("orca_trio/**/*.mjs")]:
        if str(Path(*data.parts[-2:])) not in installed:
            session.error(f"{data.name} is not in the wheel")
    session.install("mypy")
    program = shutil.copy(Path(__file__).parent / "tests/typing_usage.py", ".")
    page = (Path(__file__).parent / "docs/nightly.md").read_text()
    Path("nightly.py").write_text(page.split("```py\n")[1].split("```")[0])
    session.run("mypy", "--strict", "--config-file=", program, "nightly.py")


@nox.session
def agents(session):
    """The real CLIs against the scripted model: as pinned, or the newest with `-- --latest`."""
    install(session, "test")
    if "--latest" in session.posargs:
        folders = [install_latest(session, backend_pins(session) | ACP_PINS)]
    else:
        folders = [
            install_pinned(session, "agents", backend_pins(session)),
            install_pinned(session, "acp-agents", ACP_PINS),
        ]
    arguments = [argument for argument in session.posargs if argument != "--latest"]
    run_with_agents(session, folders, "pytest", "-m", "agents", *arguments)


@nox.session
def bench(session):
    """The benchmarks, beside the vendors' SDKs. Name sections after `--` to run only those."""
    install(session, "bench")
    session.run("python", "-m", "compileall", "-q", "orca_trio")  # as pip has done for the peers
    folders = [install_pinned(session, "agents", backend_pins(session))]
    run_with_agents(session, folders, "python", "-m", "benchmarks", *session.posargs)


@nox.session
def soak(session):
    """10,000 faulty conversations, or as many as the number after `--`."""
    install(session)
    session.run("python", "-m", "benchmarks.soak", *session.posargs)


@nox.session
def fuzz(session):
    """atheris on the line, SSE and translator code, for the seconds after `--` (60)."""
    install(session, "fuzz")
    seconds = session.posargs[0] if session.posargs else "60"
    corpus = session.create_tmp()
    limits = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}/"]
    session.run("python", "-m", "tests.fuzz.run", corpus, *limits)


def run_with_agents(session, folders, *command):
    path = os.pathsep.join([session.bin, *map(str, folders), os.environ["PATH"]])
    session.run(*offline(session), *command, env={"PATH": path}, external=True)


def backend_pins(session):
    """Maps the executable of each backend to its package, as `name@version`."""
    return dict(map(str.split, session.run("python", "-c", PINS, silent=True).splitlines()))


def install_pinned(session, name, pins):
    """Installs into the cache's folder `name`, once. Returns the folder of the executables."""
    require_node(session)
    prefix = CACHE / name
    stamp, wanted = prefix / "pins", " ".join(pins.values())
    if not stamp.exists() or stamp.read_text() != wanted or missing_from(prefix, pins):
        stamp.unlink(missing_ok=True)
        npm_install(session, prefix, pins)
        stamp.write_text(wanted)
    return prefix / EXECUTABLES


def install_latest(session, pins):
    """Installs the newest releases apart from the pinned ones, and prints their versions."""
    require_node(session)
    prefix = CACHE / "agents-latest"
    # A lock file from an earlier run would hold back what the CLIs depend on.
    shutil.rmtree(prefix, ignore_errors=True)
    latest = {name: f"{pin.rpartition('@')[0]}@latest" for name, pin in pins.items()}
    npm_install(session, prefix, latest)
    session.run("npm", "list", f"--prefix={prefix}", external=True)
    return prefix / EXECUTABLES


def npm_install(session, prefix, packages):
    options = [f"--prefix={prefix}", "--no-audit", "--no-fund"]
    session.run("npm", "install", *options, *packages.values(), external=True)
    if missing := missing_from(prefix, packages):
        session.error(f"npm did not install: {', '.join(missing)}")


def missing_from(prefix, executables):
    return [name for name in executables if not shutil.which(name, path=prefix / EXECUTABLES)]


def require_node(session):
    if node_version() < OLDEST_NODE:
        session.error("the agent CLIs need Node {}.{} or newer on PATH".format(*OLDEST_NODE))


def node_version():
    if not shutil.which("node"):
        return (0,)
    printed = subprocess.check_output(["node", "--version"], text=True)
    return tuple(map(int, printed.strip("v\n").split(".")[:2]))


def offline(session):
    """A prefix that runs a command with loopback as its only network."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *user, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if sys.platform == "linux" and subprocess.call([*prefix, "true"]) == 0:
        return prefix
    report = session.error if os.environ.get("CI") else session.warn
    report("no network namespace is to be had, so nothing would keep the CLIs off the network")
    return []
