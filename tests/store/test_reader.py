import json

import msgspec
import pytest
from harness import notes_of
from hypothesis import given
from hypothesis import strategies as st

import stepwatch
from stepwatch.store import frames, records
from stepwatch.store.reader import read_run


@pytest.fixture
def folder(clock, recorded):
    """Ten steps, each written in a frame of its own."""
    with recorded() as profiler:
        for _ in range(10):
            with stepwatch.span("work"):
                clock.tick(600)
            profiler.step()
            profiler.report()
    return profiler.out


def rank_file(folder):
    return next(folder.glob("*.frames"))


def test_a_file_cut_anywhere_keeps_the_frames_before_the_cut(folder):
    path = rank_file(folder)
    whole, counts = path.read_bytes(), []
    for length in range(0, len(whole) + 1, 7):
        path.write_bytes(whole[:length])
        counts.append(stepwatch.load(folder).report().steps.count)
    assert counts == sorted(counts)
    assert set(counts) == set(range(11))


def test_damage_is_noticed_and_never_read_as_data(folder):
    path = rank_file(folder)
    whole = path.read_bytes()

    @given(st.integers(len(frames.FILE_HEADER), len(whole) - 1), st.integers(1, 255))
    def check(at, flip):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
        report = stepwatch.load(folder).report()
        assert "damaged" in notes_of(report)
        assert report.loop_s == pytest.approx(0.6 * report.steps.count)

    check()


def test_zeros_left_by_a_crash_are_not_frames(folder):
    with rank_file(folder).open("ab") as file:
        file.write(bytes(4096))
    assert "last 4,096 bytes were left out" in notes_of(stepwatch.load(folder).report())


def test_a_run_opens_without_its_launch_file(folder):
    (folder / "stepwatch.json").write_text("{")
    report = stepwatch.load(folder).report()
    assert (report.status, report.steps.count) == ("complete", 10)
    assert "stepwatch.json" in notes_of(report)


def test_a_newer_format_says_to_upgrade(folder):
    (folder / "stepwatch.json").write_text(json.dumps({"format": records.FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="Upgrade stepwatch"):
        read_run(folder)


def test_fields_and_kinds_from_a_later_release_are_passed_over(folder, monkeypatch):
    class LongerNote(msgspec.Struct, array_like=True):
        text: str
        more: int

    class Unknown(msgspec.Struct):
        pass

    kinds = [LongerNote if kind is records.Note else kind for kind in records.RECORD_TYPES]
    monkeypatch.setattr(frames, "RECORD_TYPES", (*kinds, Unknown))
    with rank_file(folder).open("ab") as file:
        file.write(frames.encode(Unknown()) + frames.encode(LongerNote("Read.", 1)))
    assert read_run(folder).processes[0].notes == ["Read."]


def test_a_long_run_stays_small(clock, recorded):
    steps, hours = 720, 2
    with recorded() as profiler:
        for _ in range(steps):
            for name in range(30):
                with stepwatch.span(f"hook {name}"):
                    clock.tick(hours * 3.6e6 / steps / 30)
            profiler.step()
            flush()
    assert profiler.report().steps.count == steps
    assert rank_file(profiler.out).stat().st_size < 150 * steps + 0.3e6 * hours


def flush():
    """What the collector's thread does at each tick."""
    from stepwatch.instrument import session

    collector = session._session.collector
    collector._background.do(collector._tick, 10)
