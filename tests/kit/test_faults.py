"""Each realistic fault is caught, and named for what it is.

By default each adapter meets only the rule that is to catch it. With ORCA_TRIO_WHOLE_KIT=1 it meets
them all, which shows that no earlier rule blames it for something else.
"""

import os
import tempfile

import pytest

from orca_trio.testing import Scenario, check_backend
from tests.kit.faulty import Perch, Pike, Pond, factory

# Each fault, the rule that catches it, and what that must say. The four usual scenarios are enough.
FAULTS = [
    (Pike, "drops read-only", "access", "read-only"),
    (Pike, "never asks", "on_approval", "never asked"),
    (Pike, "ignores Deny", "on_approval", "Deny"),
    (Pike, "drops cwd", "cwd", "ignores `cwd`"),
    (Pike, "drops env", "env", "ignores `env`"),
    (Pike, "drops inherit_env", "inherit_env", "ignores `inherit_env`"),
    (Pike, "drops command", "command", "ignores `command`"),
    (Pike, "drops extra_args", "extra_args", "ignores `extra_args`"),
    (Pike, "drops model", "model", "ignores `model`"),
    (Pike, "drops system_prompt", "system_prompt", "ignores `system_prompt`"),
    (Pike, "uses a shell", "a prompt is only text", "through a shell"),
    (
        Pike,
        "accepts any exit",
        "an exit with no result is a crash",
        "exited with no result.*success",
    ),
    (
        Pike,
        "accepts a clean exit",
        "an exit with no result is a crash",
        "exited with no result.*success",
    ),
    (Pike, "accepts a cut-off answer", "a cut off answer is a failure", "cut off.*success"),
    (Pike, "misses the end of output", "an exit with no result is a crash", "did not notice"),
    (Pike, "misnames a crash", "an exit with no result is a crash", "'model'.*'crashed'"),
    (Pike, "calls a refusal a crash", "a refusal has its kind and status", "'crashed'.*'model'"),
    (Pike, "drops status", "a refusal has its kind and status", "loses the HTTP status"),
    (
        Pike,
        "lets a missing program raise",
        "a missing program is a failure to launch",
        "missing program.*'internal'",
    ),
    (Pike, "decodes each read", "awkward output is read", "character.*split"),
    (Pike, "takes a read for whole lines", "awkward output is read", "message that is split"),
    (Pike, "uses splitlines", "awkward output is read", "line separator"),
    (Pike, "limits lines", "awkward output is read", "long line"),
    (Pike, "chokes on the unknown", "awkward output is read", "unknown message"),
    (Pike, "leaves stderr unread", "awkward output is read", "stderr"),
    (Pike, "doubles usage", "usage is counted once", "twice"),
    (Pike, "drops usage", "usage is counted once", "reports no usage"),
    (Pike, "leaks a descriptor", "no descriptor or file is left", "leaks a descriptor"),
    (Pike, "leaks a file", "no descriptor or file is left", "leaks a temporary file"),
    (
        Pike,
        "leaks a file when cancelled",
        "no descriptor or file is left",
        "leaks a temporary file",
    ),
    (Pike, "kills only the agent", "no child of a tool is left", "tool's child"),
    (Pike, "starts afresh on an unknown id", "an unknown session is refused", "unknown id"),
    (Pike, "drops fork", "fork", "fork"),
    (Perch, "ignores Allow", "on_approval", "Allow"),
    (Perch, "keeps the first model", "model", "`model`.*fixed_at_launch"),
    (Perch, "keeps the first cwd", "cwd", "`cwd`.*fixed_at_launch"),
    (Perch, "drops keep_daemons", "keep_daemons", "ignores `keep_daemons`"),
    (Perch, "has one kind", "throttling is rate limited", "'model'.*'rate_limited'"),
    (Perch, "keeps the last usage", "usage is counted once", "only the last response"),
    (Perch, "counts only successes", "a failed run has its usage", "no usage.*fail"),
    (Perch, "resumes afresh", "resume", "starts afresh"),
    (
        Perch,
        "misnames a missing session",
        "an unknown session is refused",
        "'model'.*'session_not_found'",
    ),
    (Perch, "drops is_error", "a failed command is an error", "is_error"),
    (Perch, "swallows messages", "steers", "never reached the agent"),
    (Perch, "cannot share", "shares_transport", "shares_transport"),
    (Pond, "drops read-only", "access", "read-only"),
    (Pond, "never asks", "on_approval", "never asked"),
    (Pond, "ignores Deny", "on_approval", "Deny"),
    (Pond, "drops cwd", "cwd", "ignores `cwd`"),
    (Pond, "drops env", "env", "ignores `env`"),
    (Pond, "drops model", "model", "ignores `model`"),
    (Pond, "drops system_prompt", "system_prompt", "ignores `system_prompt`"),
    (Pond, "raises on a refusal", "a failure is a failed outcome", "RuntimeError"),
    (Pond, "garbles text", "an answer arrives once and whole", "garbles"),
    (Pond, "doubles usage", "usage is counted once", "twice"),
    (Pond, "keeps the last usage", "usage is counted once", "only the last response"),
    (Pond, "has no cost", "reports_cost", "reports_cost"),
    (Pond, "ignores the request limit", "counts_requests", "Limits.requests"),
    (Pond, "kills only the shell", "no child of a tool is left", "tool's child"),
    (Pond, "resumes afresh", "resume", "starts afresh"),
    (Pond, "accepts any id", "an unknown session is refused", "unknown id"),
    (Pond, "drops is_error", "a failed command is an error", "is_error"),
]

# With no process to stand in front of, these show only in a scenario that the factory opts in to.
FAULTS_IN_FURTHER_SCENARIOS = [
    (Pond, "accepts a cut-off answer", "a cut off answer is a failure", "cut off.*success"),
    (Pond, "has one kind", "throttling is rate limited", "'model'.*'rate_limited'"),
    (Pond, "drops status", "throttling is rate limited", "loses the HTTP status"),
    (Pond, "counts only successes", "a failed run has its usage", "no usage.*fail"),
    (Pond, "never calls tools", "tools", "ignores `tools`"),
    (Pond, "never asks a question", "on_question", "ignores `on_question`"),
]

# The agent only acts its command out, as the stand-in in the manual does.
FAULTS_WITH_NO_SHELL = [
    (Pike, "drops read-only", "access", "read-only"),
    (Pike, "ignores Deny", "on_approval", "Deny"),
    (Pike, "drops cwd", "cwd", "ignores `cwd`"),
    (Pike, "drops env", "env", "ignores `env`"),
    (Perch, "drops is_error", "a failed command is an error", "is_error"),
]


@pytest.fixture(autouse=True)
def leaked_files_stay_in_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


async def assert_caught(make_backend, rule, message, **arguments):
    only = None if os.environ.get("ORCA_TRIO_WHOLE_KIT") else [rule]
    with pytest.raises(AssertionError, match=message):
        await check_backend(make_backend, only=only, **arguments)


@pytest.mark.parametrize(("adapter", "fault", "rule", "message"), FAULTS)
async def test_a_fault_is_caught_from_the_four_scenarios(adapter, fault, rule, message):
    # These two are known only by what does not happen in time.
    patience = 4 if fault in ("misses the end of output", "leaves stderr unread") else 60
    await assert_caught(factory(adapter, fault), rule, message, patience=patience)


@pytest.mark.parametrize(("adapter", "fault", "rule", "message"), FAULTS_IN_FURTHER_SCENARIOS)
async def test_a_fault_is_caught_in_a_further_scenario(adapter, fault, rule, message):
    await assert_caught(factory(adapter, fault), rule, message, scenarios=Scenario.FURTHER)


@pytest.mark.parametrize(("adapter", "fault", "rule", "message"), FAULTS_WITH_NO_SHELL)
async def test_a_fault_is_caught_though_no_command_runs(adapter, fault, rule, message):
    await assert_caught(factory(adapter, fault, has_shell=False), rule, message)
