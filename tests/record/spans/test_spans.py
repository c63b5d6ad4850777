import asyncio
import copy
import enum
import inspect
import pickle

import pytest
from harness import notes_of

import stepwatch
from stepwatch.record.native.core import core
from stepwatch.record.spans.span import MAX_NAMES, OVERFLOW_NAME


def by_name(profiler):
    return {span.name: span for span in profiler.report().spans}


@stepwatch.span("module level")
def documented(x, scale=2):
    """Doubles."""
    return x * scale


def test_counts_totals_and_percentiles(clock, recorded):
    with recorded() as profiler:
        for ms in range(1, 101):
            with stepwatch.span("outer"):
                clock.tick(1)
                with stepwatch.span("inner"):
                    clock.tick(ms)
    outer, inner = profiler.report().spans
    assert (outer.name, outer.calls, outer.total_s, outer.self_s) == ("outer", 100, 5.15, 0.1)
    assert (inner.self_s, inner.max_s) == (5.05, 0.1)
    assert [inner.median_s, inner.p95_s, inner.p99_s] == pytest.approx(
        [0.05, 0.095, 0.099], rel=0.032
    )


def test_a_decorated_function_keeps_its_face(recorded):
    class Model:
        @stepwatch.span
        def method(self):
            return self

    model = Model()
    with recorded() as profiler:
        assert documented(3, scale=4) == 12
        assert model.method() is model
    assert (documented.__name__, documented.__doc__) == ("documented", "Doubles.")
    assert list(inspect.signature(documented).parameters) == ["x", "scale"]
    assert pickle.loads(pickle.dumps(documented)) is documented
    assert set(by_name(profiler)) == {"module level", Model.method.__qualname__}


def test_a_generator_is_timed_while_it_runs(clock, recorded):
    @stepwatch.span("produce")
    def produce():
        clock.tick(1)
        received = yield "first"
        clock.tick(2)
        return received

    with recorded() as profiler:
        generator = produce()
        assert next(generator) == "first"
        clock.tick(50)
        with pytest.raises(StopIteration, match="sent"):
            generator.send("sent")
    assert inspect.isgeneratorfunction(produce)
    assert by_name(profiler)["produce"].total_s == 0.003


def test_a_coroutine_is_timed_while_it_runs(clock, recorded):
    @stepwatch.span("load")
    async def load(value):
        clock.tick(1)
        await asyncio.sleep(0)
        clock.tick(2)
        return value

    async def main():
        return await asyncio.gather(load(1), load(2))

    with recorded() as profiler:
        assert asyncio.run(main()) == [1, 2]
    assert by_name(profiler)["load"].total_s == 0.006


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_adds_to_the_same_totals(recorded, clone, sync):
    span = stepwatch.span("copied", sync=sync)
    with recorded() as profiler:
        with span:
            copied = clone(span)
        with copied:
            pass
    assert repr(copied) == repr(span)
    assert by_name(profiler)["copied"].calls == 2


def test_any_name_survives(recorded):
    class Names(str, enum.Enum):
        LOAD = "load"

    names = ['say "größe"', "", "a\nb\x00\x1b[31m", "x" * 5000]
    with recorded() as profiler:
        for name in [*names, Names.LOAD, "\udc80"]:
            with stepwatch.span(name):
                pass
    assert set(by_name(profiler)) == {*names, "load", "\\udc80"}


def test_endless_names_share_one_entry(recorded):
    with recorded() as profiler:
        for index in range(MAX_NAMES + 500):
            with stepwatch.span(f"step {index}"):
                pass
    spans = by_name(profiler)
    assert (len(spans), spans[OVERFLOW_NAME].calls) == (MAX_NAMES + 1, 500)
    assert OVERFLOW_NAME in notes_of(profiler.report())


def test_names_from_before_a_run_take_none_of_its_own(recorded):
    for index in range(MAX_NAMES):
        stepwatch.span(f"step {index}")
    assert stepwatch.span("decorated").name == "decorated"
    assert len(core.span_cache) <= MAX_NAMES
    decorated = stepwatch.span("decorated")(int)
    with recorded() as profiler:
        decorated()
    assert set(by_name(profiler)) == {"decorated"}


def test_a_million_in_a_tight_loop_are_all_kept(recorded):
    with recorded() as profiler:
        for _ in range(1_000_000):
            with stepwatch.span("tight"):
                pass
    assert by_name(profiler)["tight"].calls == 1_000_000


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: stepwatch.span(3), "must be a string, not int"),
        (lambda: stepwatch.span("a", synch=True), r"^span\(\) .*synch"),
        (lambda: stepwatch.span(), r"^span\(\) .*name"),
        (lambda: stepwatch.span("a")(3), "decorates a function"),
        (lambda: stepwatch.iterate(3), "something to loop over, not int"),
    ],
)
def test_misuse_raises_at_the_call(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()


class Settable(list):
    pass


def test_iterate_behaves_like_its_source():
    items = stepwatch.iterate([1, 2, 3])
    assert (len(items), list(items), list(items), items.index(2)) == (3, [1, 2, 3], [1, 2, 3], 1)
    assert list(pickle.loads(pickle.dumps(items))) == [1, 2, 3]
    source = Settable([1])
    stepwatch.iterate(source).size = 8
    assert source.size == 8
    once = stepwatch.iterate(n for n in range(3))
    assert once and (next(once), list(once), list(once)) == (0, [1, 2], [])
