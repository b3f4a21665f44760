import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.services.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Storage clients must never look for credentials at a cloud's metadata address.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, which the processes that tests start would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def machine_cache(tmp_path_factory):
    """Keeps layouts and downloaded chunks out of the user's own cache."""
    os.environ["PREBAKE_CACHE"] = str(tmp_path_factory.mktemp("machine-cache"))


@pytest.fixture(scope="session")
def public_data():
    """A folder of third-party files that the project does not ship."""
    if not os.environ.get("PREBAKE_TEST_DATA"):
        pytest.skip("PREBAKE_TEST_DATA is not set")
    return Path(os.environ["PREBAKE_TEST_DATA"])
