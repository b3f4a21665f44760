import gc
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from prebake.runtime.processes import usable_cores
from tests.support import ROOT
from tests.threaded import builders_on_threads, workers_on_threads

pytest_plugins = ["tests.services.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Storage clients must never look for credentials at a cloud's metadata address.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")

# The tests start thousands of interpreters, and each would otherwise compile prebake anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests/startup")]))
gc.set_threshold(50_000)  # as there

# Workers take whole files. These go first, so that no worker is left alone with a long one at the end.
LONGEST_FILES = [
    "tests/test_docs.py",
    "tests/builder/test_ray.py",
    "tests/tokenizer/test_exact.py",
    "tests/hf/test_trainers.py",
    "tests/fms/test_command_line.py",
    "tests/kubeflow/test_pods.py",
    "tests/builder/test_one_builder.py",
]


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests mostly wait for servers, leases and other processes."""
    return usable_cores() + 1


def pytest_itemcollected(item):
    """Starting the S3 server takes seconds in every worker that needs it."""
    if "s3_endpoint" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items):
    """Puts the longest files first, then the others that have slow tests, and keeps the order within a file."""

    def file_of(item):
        return item.nodeid.partition("::")[0]

    slow_files = [file_of(item) for item in items if item.get_closest_marker("slow")]
    places = {name: place for place, name in enumerate(dict.fromkeys([*LONGEST_FILES, *slow_files]))}
    items.sort(key=lambda item: places.get(file_of(item), len(places)))


def pytest_collection_finish():
    """Spares the garbage collector the objects of torch and transformers, which live to the end anyway."""
    gc.freeze()


def pytest_sessionfinish():
    """Collects now what pytest would as it ends, when xdist interrupts a worker that takes over five seconds."""
    gc.collect()
    gc.freeze()


def fail_if_skipped(report):
    """Where everything must run, a skip of any kind is a failure."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("PREBAKE_TEST_REQUIRE_ALL") == "1":
        reason = report.longrepr[2].removeprefix("Skipped: ")
        report.outcome, report.longrepr = "failed", f"{reason}, and PREBAKE_TEST_REQUIRE_ALL=1 allows no skip"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, which the processes that tests start would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def machine_cache(tmp_path_factory):
    """Keeps downloaded chunks out of the user's own cache."""
    os.environ["PREBAKE_CACHE"] = str(tmp_path_factory.mktemp("machine-cache"))


@pytest.fixture(scope="session")
def public_data():
    """A folder of third-party files that the project does not ship."""
    if not os.path.isdir(os.environ.get("PREBAKE_TEST_DATA", "")):
        pytest.skip("PREBAKE_TEST_DATA does not name a folder")
    return Path(os.environ["PREBAKE_TEST_DATA"])


@pytest.fixture
def threaded_workers(monkeypatch):
    with workers_on_threads():
        yield
        monkeypatch.undo()  # a test may have replaced the same names


@pytest.fixture
def threaded_builders(threaded_workers):
    with builders_on_threads():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """Where all the tests of a file have threaded workers, so do the fixtures that they share."""
    marks = request.node.iter_markers("usefixtures") if fixturedef.scope == "module" else ()
    threaded = any({"threaded_workers", "threaded_builders"} & {*mark.args} for mark in marks)
    with workers_on_threads() if threaded else nullcontext():
        return (yield)
