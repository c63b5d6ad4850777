"""Exact profiles of chosen spans. None of this needs torch."""

import cProfile
import pstats
import threading
import time

import pytest
from harness import notes_of

import stepwatch

# Other libraries' callbacks would rightly show in the profiles.
pytestmark = pytest.mark.usefixtures("no_collections")


def leaf():
    return len("x")


def rest(seconds):
    time.sleep(seconds)


def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def stats_of(profiler):
    return {
        saved.span: {key[2]: row for key, row in pstats.Stats(saved.path).stats.items()}
        for saved in profiler.report().function_profiles
    }


def test_calls_are_counted_in_the_chosen_span_only(recorded):
    with recorded(functions="chosen") as profiler:
        for _ in range(200):
            with stepwatch.span("chosen"):
                leaf(), leaf(), fib(4)
            with stepwatch.span("other"):
                leaf()
    ((span, stats),) = stats_of(profiler).items()
    assert span == "chosen"
    assert {name: row[:2] for name, row in stats.items()} == {
        "leaf": (400, 400),
        "<built-in method builtins.len>": (400, 400),
        "fib": (200, 1800),
        "<span chosen>": (200, 200),
    }


def test_a_parent_keeps_the_time_after_its_child_ends(recorded):
    def work():
        with stepwatch.span("child"):
            leaf()
        end = time.perf_counter() + 0.05
        while time.perf_counter() < end:
            pass
        rest(0.05), leaf()

    with recorded(functions=["parent", "child"]) as profiler, stepwatch.span("parent"):
        leaf(), work()
    stats = stats_of(profiler)
    assert (stats["parent"]["leaf"][0], stats["child"]["leaf"][0]) == (3, 1)
    assert stats["parent"]["work"][3] >= 0.1
    assert stats["child"].keys() == {"leaf", "<built-in method builtins.len>", "<span child>"}


def test_a_recursive_span_counts_each_call_once(recorded):
    @stepwatch.span("walk")
    def walk(depth):
        leaf()
        return depth and walk(depth - 1)

    with recorded(functions="walk") as profiler:
        walk(4)
    assert stats_of(profiler)["walk"]["leaf"][0] == 5


def test_a_busy_second_thread_changes_nothing(recorded):
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            fib(8)

    thread = threading.Thread(target=churn)
    with recorded(functions="chosen") as profiler:
        thread.start()
        with stepwatch.span("chosen"):
            rest(0.2)
        stop.set()
        thread.join()
    stats = stats_of(profiler)["chosen"]
    assert stats["rest"][3] >= 0.2 and "fib" not in stats


def test_the_users_own_profiler_keeps_the_hook(recorded):
    theirs = cProfile.Profile()
    with recorded(functions="chosen") as profiler, theirs:
        with stepwatch.span("chosen"):
            leaf()
        leaf()
    assert [row[0] for key, row in pstats.Stats(theirs).stats.items() if key[2] == "leaf"] == [2]
    assert "another profiler" in notes_of(profiler.report())


def test_a_span_that_is_open_at_the_end_is_saved_and_frees_the_hook(recorded):
    with recorded(functions="open") as profiler:
        stepwatch.span("open").__enter__()
        leaf()
    assert stats_of(profiler)["open"]["leaf"][0] == 1
    with cProfile.Profile():
        assert type(stepwatch.span("open")).__name__ == "Span"


def test_any_name_gives_a_safe_file_and_a_missing_span_a_note(workspace):
    name = "../größe " + "x" * 300
    script = workspace.write(f"import stepwatch\nwith stepwatch.span({name!r}): sorted([])")
    done = workspace.run("--functions", name, "--functions", "typo", script)
    (saved,) = workspace.out.glob("*.prof")
    assert saved.name in done.stderr.replace("\n", "").replace(" ", "")
    assert "No function profile of 'typo'" in notes_of(workspace.report())


@pytest.mark.parametrize("functions", [[leaf], "", 3])
def test_bad_names_are_refused_at_the_call(functions):
    with pytest.raises(ValueError, match="span names"):
        stepwatch.profile(functions=functions)


def test_a_profiled_span_may_outlast_its_profiler(tmp_path):
    profiler = stepwatch.profile(tmp_path, quiet=True, functions="open").start()
    with stepwatch.span("open"):
        profiler.stop()
    assert [(each.name, each.calls) for each in profiler.report().spans] == [("open", 1)]
