"""The caller's MCP servers: whose a tool is, and an OpenCode that fails to start or stop one."""

import pytest

from orca_trio._backends.opencode.tools import CallersTools
from tests.support import failure_of, is_alive, result_of

SERVERS = {"docs": {"command": "docs"}, "wiki": {"url": "http://127.0.0.1:1/mcp"}}


@pytest.mark.parametrize(
    ("tool", "input", "server"),
    [
        ("docs_lookup", {}, "docs"),
        ("docs_old_lookup", {}, None),
        ("docs_scribble", {}, None),
        ("docsearch_lookup", {}, None),
        ("read_mcp_resource", {"server": "docs"}, "docs"),
        ("read_mcp_resource", {"server": "docs.old"}, None),
        ("read_mcp_resource", {"server": ["docs"]}, None),
        ("list_mcp_resources", {}, None),
    ],
)
def test_only_a_name_that_is_surely_the_callers_counts(tool, input, server):
    tools = CallersTools(("docs", "read", "list"), ["docs_scribble", "docs?old_*"])
    assert tools.server_of(tool, input) == server


@pytest.mark.parametrize("refused", [None, "POST mcp", "POST disconnect"])
async def test_an_opencode_that_may_still_have_a_server_is_closed(fake, refused):
    fake.refuses = {refused}
    async with fake.backend(mcp_servers=SERVERS).warm() as warm:
        outcome = await warm.run("x")
        failure_of(outcome, "protocol") if refused == "POST mcp" else result_of(outcome)
        assert is_alive(*fake.pids) == (refused is None)
