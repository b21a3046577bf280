import os
import signal
import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from orca_trio._process import guardian
from orca_trio._sandbox.host import mechanism
from orca_trio._values.ambient import with_options

_patient = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, database=None, max_examples=100, **_patient)
# pytest --hypothesis-profile=long
settings.register_profile("long", derandomize=False, max_examples=5000, **_patient)
settings.load_profile("quick")

# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So it is with a hangup under nohup. A handler keeps pytest alive too, and is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def unconfined_where_it_must_be(request):
    """On a host that cannot confine, tests say so once, as a user there does with `flow`."""
    must_be = mechanism().lack and not request.node.get_closest_marker("default_sandbox")
    with with_options({"sandbox": False} if must_be else {}):
        yield


@pytest.fixture(autouse=True)
def throwaway_state_folder(tmp_path_factory):
    """Keeps the jobs of each test apart, and out of the user's own state folder.

    It is undone last, so that whatever else a test does to the environment ends with the test.
    """
    folder = tmp_path_factory.getbasetemp() / "state" / os.urandom(8).hex()
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder)):
        yield


@pytest.fixture
def standing_guardian(tmp_path):
    """One guardian for a whole test. Starting one for each git process is a third of its cost."""
    guardian.guard_folder(nothing := str(tmp_path / "never made"))
    yield
    guardian.release_folder(nothing)


@pytest.fixture(autouse=True)
def forget_tracer_provider():
    """OpenTelemetry lets a process set its provider only once, and several tests do."""
    yield
    if (trace := sys.modules.get("opentelemetry.trace")) is not None:
        trace._TRACER_PROVIDER = None
        trace._TRACER_PROVIDER_SET_ONCE = type(trace._TRACER_PROVIDER_SET_ONCE)()
