"""Programs that were written against the first release."""

import pytest
from harness import RELEASE


@pytest.mark.parametrize("name", ["plain_loop.py", "lightning_cli.py"])
def test_a_program_of_the_release_runs(workspace, name):
    done = workspace.python(str(RELEASE / name))
    assert done.returncode == 0 and "stepwatch: warning" not in done.stderr, done.stderr


@pytest.mark.process
def test_every_name_argument_flag_and_key_of_the_release_is_still_there(pickled_today):
    done = pickled_today.python(str(RELEASE / "list_surface.py"))
    assert done.returncode == 0, done.stderr
    released = (RELEASE / "surface.txt").read_text().splitlines()
    assert sorted({*released} - {*done.stdout.splitlines()}) == []
