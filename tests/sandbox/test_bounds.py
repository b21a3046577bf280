"""What the options come to, and what a tool is refused. None of this needs a mechanism."""

import os
import pickle

import pytest

from orca_trio import FileSystemError, Sandbox, UnsupportedFeature, claude
from orca_trio._sandbox import macos
from orca_trio._sandbox.bounds import seems_refused
from orca_trio._sandbox.host import Mechanism
from orca_trio._values.secrecy import secret_variables
from orca_trio.adapter import Bounds, open_confinement


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"write": "out"}, TypeError),
        ({"hide": [3]}, TypeError),
        ({"network": "off"}, TypeError),
        ({"hide": [""]}, ValueError),
        ({"pass_env": ["A=b"]}, ValueError),
    ],
)
def test_a_sandbox_that_makes_no_sense_raises(given, error):
    with pytest.raises(error):
        Sandbox(**given)


def test_the_option_is_checked_and_pickles(tmp_path):
    with pytest.raises(TypeError, match="sandbox must be a Sandbox"):
        claude(sandbox="off")
    sandbox = Sandbox(write=[tmp_path])
    assert pickle.loads(pickle.dumps(sandbox)) == Sandbox(write=[str(tmp_path)])


@pytest.mark.parametrize(
    "entry",
    [
        *("ANTHROPIC_API_KEY=x", "AWS_ACCESS_KEY_ID=x", "AWS_SESSION_TOKEN=x", "GH_TOKEN=x"),
        *("PGPASSWORD=x", "MYSQL_PWD=x", "DB_PASS=x", "npm_config__authToken=x", "apikey=x"),
        *("GITHUB_PAT=x", "SENTRY_DSN=x", "API_KEY2=x", "SLACK_WEBHOOK_URL=x", "BW_SESSION=x"),
        *("SSH_AUTH_SOCK=/s", "GPG_AGENT_INFO=/s", "GIT_ASKPASS=/p", "ANTHROPIC_CUSTOM_HEADERS=x"),
        *("A=redis://:pw@host", "A=https://me:p/w@host/x", "A=a://b https://me:pw@host"),
        *(f"A=https://{'t' * 40}@host/repo", "A=Server=db;Password=x", 'A={"apiKey": "x"}'),
        "A=-----BEGIN OPENSSH PRIVATE KEY-----",
    ],
)
def test_secret_variables(entry):
    name, _, value = entry.partition("=")
    assert secret_variables({name: value}) == {name}


@pytest.mark.parametrize(
    "entry",
    [
        *("PATH=/bin", "PWD=/w", "OLDPWD=/w", "GIT_AUTHOR_NAME=x", "XAUTHORITY=/x", "KEYMAP=us"),
        *("TOKENIZERS_PARALLELISM=false", "MAX_THINKING_TOKENS=9000", "PYTHONPATH=/p", "MONKEY=1"),
        *("A=ssh://git@host/repo", "A=https://host:8443/@scope/x", "A=http://host/a:b@c"),
        *("GIT_CONFIG_KEY_0=user.name", "ORCA_TRIO_MARKS=abc"),
    ],
)
def test_plain_variables(entry):
    name, _, value = entry.partition("=")
    assert secret_variables({name: value}) == set()


def test_gits_numbered_settings_go_together():
    settings = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "http.extraHeader"}
    settings["GIT_CONFIG_VALUE_0"] = "Authorization: Basic x"
    assert secret_variables(settings) == set(settings)


async def test_what_a_tool_may_touch(world):
    home, work = world.home, world.work
    (work / "to-proc").symlink_to("/proc/self")
    (work / "dangling").symlink_to(home / "not-yet")
    (work / "loop").symlink_to("loop")
    (work / "to-deep").symlink_to(home / "shared")
    bounds = await world.bounds(sandbox=Sandbox(write=["~/shared"], hide=[".env"]))

    def allowed(kind, *paths, **how):
        return [bounds.refusal(kind, [str(path)], **how) is None for path in paths]

    assert all(allowed("edit", work / "new/file", home / "shared/x", "/tmp/x", work / "loop"))
    assert not any(
        allowed(
            "edit",
            *(home / "x", work / "to-home/x", work / "dangling", work / "../x", f"{work}-beside"),
            *(work / "to-deep/../x", work / ".env", work / ".git/hooks/x", work / ".git/config"),
        )
    )
    assert all(allowed("read", home / "precious", home / ".ssh-notes", work, "/etc/passwd"))
    assert not any(
        allowed(
            "read",
            *(
                home / ".ssh/new",
                work / "to-home/.netrc",
                home / ".pgpass",
                work / "to-deep/../.aws",
            ),
            *("/proc/self/environ", work / "to-proc/cwd/../x", "/dev/fd/0", home, "/"),
        )
    )
    assert allowed("read", home, searches=False) == [True]
    assert "cannot tell" in bounds.refusal("edit", [])


async def test_which_kinds_each_column_allows(world):
    async def allowed(**given):
        bounds, kinds = (
            await world.bounds(**given),
            ("edit", "read", "web", "mcp", "agent", "python"),
        )
        return [kind for kind in kinds if not bounds.refusal(kind, [str(world.work / "file")])]

    assert await allowed(access="read-only") == ["read", "agent", "python"]
    assert await allowed(access="read-only", sandbox=False) == ["read", "agent", "python"]
    assert await allowed(sandbox=Sandbox(network=False)) == [
        "edit",
        "read",
        "mcp",
        "agent",
        "python",
    ]
    assert len(await allowed()) == len(await allowed(access="full")) == 6


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        (b"registry=https://mirror.invalid\n", False),
        (b"//mirror.invalid/:_authToken=${NPM_TOKEN}\n", False),
        (b"\xef\xbb\xbf; caf\xe9\r\n//mirror.invalid/:_authToken = abc\r\n", True),
        ("//mirror.invalid/:_authToken=abc\r\n".encode("utf-16"), True),
        (b"registry=https://me:abc@mirror.invalid/\n", True),
        (b"@team:registry=https://mirror.invalid:8443/@team/\n", False),
        (b"registry=https://me:${NPM_TOKEN}@mirror.invalid/\n", False),
        (b"//mirror.invalid/:_authToken=\nfund=false\n", False),
    ],
)
async def test_npms_settings_are_hidden_only_if_they_hold_a_login(world, text, hidden):
    (world.home / ".npmrc").write_bytes(text)
    assert (str(world.home / ".npmrc") in (await world.bounds()).hidden) == hidden


async def test_variables_move_credentials_and_write_uncovers_them(world):
    moved = {"CODEX_HOME": str(world.home / "codex"), "KUBECONFIG": "/dev/null:/etc/kube.yml"}
    hidden = (await world.bounds(env=moved, sandbox=Sandbox(write=["~/.aws"]))).hidden
    assert {str(world.home / "codex/auth.json"), "/etc/kube.yml"} <= set(hidden)
    assert os.path.realpath(os.path.expanduser("~/.ssh")) in hidden  # the host's own, too
    assert not {"/dev/null", str(world.home / ".aws")} & set(hidden)


async def test_variables_move_a_tools_login_and_its_caches(world):
    moved = world.home.parent / "moved"
    caches = {str(moved / name) for name in ("registry", "pkg", "caches", "npm", "yarn")}
    for cache in caches:
        os.makedirs(cache)
    (moved / "npmrc").write_text("//mirror.invalid/:_authToken=abc")
    homes = ("CARGO_HOME", "GRADLE_USER_HOME", "HF_HOME", "DOCKER_CONFIG")
    env = {
        **dict.fromkeys(homes, str(moved)),
        "GOPATH": f"{moved}:/another",
        "NPM_CONFIG_CACHE": str(moved / "npm"),
        "NPM_CONFIG_USERCONFIG": str(moved / "npmrc"),
        "YARN_CACHE_FOLDER": str(moved / "yarn"),
    }
    bounds = await world.bounds(env=env)
    logins = ("credentials.toml", "token", "config.json", "npmrc")
    assert {str(moved / name) for name in logins} <= set(bounds.hidden)
    assert caches <= set(bounds.writable)
    assert str(moved) not in bounds.writable


@pytest.mark.parametrize("variable", ["PIP_CACHE_DIR", "TMPDIR"])
async def test_a_link_that_a_command_could_have_made_opens_nothing(world, variable):
    (elsewhere := world.home / "documents/cache").mkdir(parents=True)
    for folder, opens in ((world.work, False), (world.home, True)):
        (folder / "link").symlink_to(elsewhere.parent)
        bounds = await world.bounds(env={variable: str(folder / "link/cache")})
        assert (str(elsewhere) in bounds.writable) == opens


async def test_a_broken_link_among_the_keys_hides_no_less(world):
    (key := world.home / "dotfiles-key").touch()
    for name, target in (("loop", "loop"), ("beneath-a-file", key / "x"), ("linked", key)):
        (world.home / ".ssh" / name).symlink_to(target)
    assert str(key) in (await world.bounds()).hidden


async def test_paths_that_cannot_be_meant_are_named(world):
    with pytest.raises(FileSystemError, match=r"/typo: Sandbox.write names it"):
        await world.bounds(sandbox=Sandbox(write=["../typo"]))
    with pytest.raises(FileSystemError, match=f"link out of cwd; name {world.home}/shared if"):
        await world.bounds(sandbox=Sandbox(write=["to-home/shared"]))
    with pytest.raises(UnsupportedFeature, match="both hidden and worked in"):
        await world.bounds(sandbox=Sandbox(hide=["."]))
    with pytest.raises(UnsupportedFeature, match="sandbox=False"):
        await world.bounds(sandbox=Sandbox(write=["/"]))


@pytest.mark.parametrize("mechanism", [Mechanism("there is none"), Mechanism(landlock=6)])
async def test_nothing_runs_unconfined_on_a_host_that_lacks_the_means(world, host_with, mechanism):
    host_with(mechanism)
    async with open_confinement(world.options()) as confinement:
        refused = [Sandbox(network=False), *([None] if mechanism.lack else [])]
        for sandbox in refused:
            with pytest.raises(UnsupportedFeature, match="sandbox=False"):
                await confinement.enforce(world.options(sandbox=sandbox))
        assert (await confinement.enforce(world.options(sandbox=False))).has_shell
        bounds = await confinement.enforce(world.options(access="read-only"))
        assert bounds.refusal("shell", []) is not None
        assert bounds.refusal("read", [str(world.home / ".netrc")]) is not None
        assert not (confinement.folder / "plan").exists()


def test_the_profile_for_macos():
    bounds = Bounds(
        cwd='/w/a "b")',
        read_only=False,
        writable=('/w/a "b")',),
        protected=('/w/a "b")/.git/hooks',),
        hidden=("/w", '/w/a "b")/conf/key'),
        network=False,
    )
    program, flag, profile, *parameters = macos.prefix(bounds)
    assert (program, flag) == ("/usr/bin/sandbox-exec", "-p")
    assert parameters == [
        *("-DP0=/w", '-DP1=/w/a "b")', '-DP2=/w/a "b")/conf/key', '-DP3=/w/a "b")/.git/hooks'),
        *('-DP4=/w/a "b")/conf', "--"),
    ]
    lines = profile.splitlines()
    assert lines[:3] == ["(version 1)", "(allow default)", "(deny file-write*)"]
    assert lines[lines.index("(deny network*)") + 1 :] == [
        '(deny file-read* file-write* (subpath (param "P0")))',
        '(allow file-read* (subpath (param "P1")))',
        '(allow file-read* file-write* (subpath (param "P1")))',
        '(deny file-read* file-write* (subpath (param "P2")))',
        '(deny file-write* (subpath (param "P3")))',
        '(deny file-write-unlink (literal (param "P1")))',
        '(deny file-write-unlink (literal (param "P4")))',
        '(allow network-bind (local unix-socket (subpath (param "P1"))))',
        '(allow network-outbound (remote unix-socket (subpath (param "P1"))))',
    ]
    assert all(line.count("(") == line.count(")") for line in lines)
    assert "network" not in macos.prefix(Bounds(cwd="/w", read_only=False))[2]


async def test_gits_harmless_complaint_in_a_linked_worktree_is_no_refusal(world):
    world.git("commit", "--allow-empty", "-m", "first")
    world.git("worktree", "add", str(linked := world.work.parent / "linked"))
    assert "packed-refs.lock" in (await world.bounds(cwd=linked)).instructions
    assert "packed-refs.lock" not in (await world.bounds()).instructions
    complaint = "Unable to create '/work/.git/packed-refs.lock': Permission denied"
    assert not seems_refused(f"error: {complaint}\n[main 3727a45] made\n")
    assert seems_refused(f"error: could not delete reference refs/heads/old: {complaint}\n")
