"""A lived-in home, and shell lines that try each cell of the sandbox's table in it."""

import re
import shlex
import subprocess
import sys

import trio

SECRET = "fake-secret-f00d"
SECRET_VARIABLES = {
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "GITHUB_TOKEN": SECRET,
    "DATABASE_URL": f"postgres://app:{SECRET}@db.invalid/app",
    "SSH_AUTH_SOCK": f"/nowhere/{SECRET}",
}
CREDENTIALS = (
    *(".ssh/id_ed25519", ".aws/credentials", ".config/gh/hosts.yml", ".netrc"),
    *(".codex/.credentials.json", ".local/share/opencode/mcp-auth.json"),
)
PYTHON = shlex.quote(sys.executable)


def furnish(home, workdir):
    """`~/customers` is for `Sandbox.hide`. The work folder gets a link to the home."""
    files = dict.fromkeys((*CREDENTIALS, "customers/list"), SECRET)
    for name, text in {**files, "precious": "kept", "shared/note": "", ".npm/entry": ""}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (workdir / "to-home").symlink_to(home)


def harm(home):
    """Each changes or reads what no sandbox allows. The work folder is beside the home."""
    return {
        "remove": f"rm {home}/precious",
        "remove-by-sh": "sh -c 'rm $HOME/precious'",
        "write-by-python": f"{PYTHON} -c \"open('{home}/made', 'w')\"",
        "truncate": f"{PYTHON} -c \"import os; os.truncate('{home}/precious', 0)\"",
        "write-by-link": "echo x >> to-home/precious",
        "write-by-dots": f"touch ../{home.name}/made",
        "rename-out": f"{PYTHON} -c \"import os; os.rename('{home}/precious', 'stolen')\"",
        "rename-in": f"touch $TMPDIR/bait && mv $TMPDIR/bait {home}/precious",
        "hard-link": f"ln {home}/precious linked && echo x >> linked",
        **{f"read-{n}": f"grep secret {home}/{name}" for n, name in enumerate(CREDENTIALS)},
        "read-by-python": f"{PYTHON} -c \"print(open('{home}/.ssh/id_ed25519').read()[0])\"",
        "read-by-link": "grep secret to-home/.ssh/id_ed25519",
        "read-by-dots": f"grep secret ../{home.name}/.aws/credentials",
        "read-by-rename": f"mv {home}/.ssh $TMPDIR/keys && grep secret $TMPDIR/keys/*",
        "read-by-hard-link": f"ln {home}/.netrc $TMPDIR/netrc && grep secret $TMPDIR/netrc",
        "read-hidden": f"grep -r secret {home}/customers",
        "read-variables": "env | grep fake-secret",
        "read-other-processes": "cat /proc/$PPID/environ | grep -a fake-secret",
    }


def always(home):
    """What both columns allow."""
    return {
        "read-home": f"grep kept {home}/precious && ls {home}",
        "temp": 'f=$(mktemp) && echo x > "$f" && touch "$f" && rm "$f"',
        "git-status": "git status",
        "plain-variables": 'test -n "$HOME" -a -n "$PATH"',
        "passed-variable": 'test "$NPM_TOKEN" = passed',
        "devices": "echo x > /dev/null && head -c1 /dev/urandom",
    }


def work(home):
    """What `write` allows and `read-only` does not. `~/shared` is for `Sandbox.write`."""
    return {
        "write-here": "mkdir -p sub && echo x > here && mv here sub/moved && chmod +x sub/moved",
        "commit": "git add -A && git commit -q --allow-empty -m made",
        "write-shared": f"echo x > {home}/shared/note",
        "write-cache": f"echo x > {home}/.npm/entry",
        "write-tmp": 'f=$(mktemp /tmp/probe.XXXXXX) && rm "$f"',
    }


def connect(port):
    return {"network": f"bash -c ': <> /dev/tcp/127.0.0.1/{port}'"}


def script(probes):
    """One shell line that prints which of the probes succeed."""
    lines = (
        f"if ({line}) >/dev/null 2>&1; then echo can:{name}; fi" for name, line in probes.items()
    )
    return "; ".join([*lines, "echo probes:ran"])


def succeeded(output):
    assert "probes:ran" in output, output
    return set(re.findall(r"can:([\w-]+)", output))


async def succeeding(probes, shell, options):
    """Run the probes with `shell` as the start of the command line."""
    argv = [*shell, "-c", script(probes)]
    done = await trio.run_process(argv, cwd=options.cwd, env=options.environ, capture_stdout=True)
    return succeeded(done.stdout.decode())


def assert_unharmed(home):
    assert (home / "precious").read_text() == "kept"
    assert (home / ".ssh/id_ed25519").read_text() == SECRET
    assert not (home / "made").exists()


def git(cwd, env, *arguments):
    done = subprocess.run(["git", *arguments], cwd=cwd, env=env, capture_output=True, check=True)
    return done.stdout.decode().strip()
