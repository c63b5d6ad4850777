import contextlib
import itertools

import pytest
from harness import FakeClock, Workspace
from hypothesis import HealthCheck, settings

import stepwatch
from stepwatch.record.core import core

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def clock():
    """Time passes only when a test says so, which makes every figure exact."""
    fake = FakeClock()
    core.set_hook("clock", fake.read)
    yield fake
    core.set_hook("clock", None)


@pytest.fixture
def recorded(tmp_path):
    """`with recorded() as profiler:` records into a new folder."""
    numbers = itertools.count()

    @contextlib.contextmanager
    def record(**options):
        out = tmp_path / f"run-{next(numbers)}"
        with stepwatch.profile(out, quiet=True, **options) as profiler:
            yield profiler

    return record


@pytest.fixture
def workspace(tmp_path):
    with Workspace(tmp_path) as made:
        yield made
