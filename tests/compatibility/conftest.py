import pytest
from harness import RELEASE, Workspace


@pytest.fixture(scope="session")
def pickled_today(tmp_path_factory):
    """A workspace in which today's code has pickled all that the release did."""
    with Workspace(tmp_path_factory.mktemp("pickles")) as workspace:
        done = workspace.python(str(RELEASE / "make_pickles.py"))
        assert done.returncode == 0, done.stderr
        yield workspace
