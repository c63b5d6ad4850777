"""Every form of snapshot is read, and any other file is refused with its cause."""

import gzip
import io
import os
import pickle
import random
import struct
import zipfile

import pytest
from snapshot_parts import EMULATED, MAIN, MIB, Allocator, kinds_of, report_on, saved

from stepwatch.snapshots import plain_pickle, reader
from stepwatch.snapshots.errors import BadSnapshot
from stepwatch.system.errors import InputError

REAL = (EMULATED / "fragmented.pickle").read_bytes()
START = b"\x80\x04"


def segment(**changes):
    blocks = [{"size": 512, "state": "active_allocated"}, {"size": 1536, "state": "inactive"}]
    return {"address": 4096, "total_size": 2048, "blocks": blocks} | changes


def with_entries(*entries):
    return {"segments": [], "device_traces": [list(entries)]}


def with_frames(frames):
    return [segment(blocks=[{"size": 512, "state": "active_allocated", "frames": frames}])]


def doubled(times):
    shared = []
    for _ in range(times):
        shared = [shared, shared]
    return shared


def within_itself():
    snapshot = {"segments": []}
    snapshot["segments"].append(snapshot["segments"])
    return snapshot


def zipped():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", REAL)
    return packed.getvalue()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_any_binary_protocol_is_read_plain_or_gzipped(tmp_path, protocol, pack):
    snapshot = pickle.loads(REAL)
    # Enough pairs that some frame of the pickle ends inside one.
    snapshot["later"] = [[(at, 2**64 - at) for at in range(1, 40_000)], "long" * 99, 0.5, None]
    report = report_on(saved(tmp_path, pack(pickle.dumps(snapshot, protocol))))
    assert report.devices == report_on(EMULATED / "fragmented.pickle").devices


def test_a_bare_list_of_segments_gives_the_state_and_how_to_record_more(tmp_path):
    report = report_on(saved(tmp_path, [segment()]))
    (device,) = report.devices
    assert (device.peak, device.final.allocated_bytes, device.final.free_bytes) == (None, 512, 1536)
    assert kinds_of(device) == {"unknown": 512} and "_record_memory_history" in report.advice[0]


def test_an_old_block_has_its_frames_in_its_history(tmp_path):
    history = [{"addr": 4096, "real_size": 500, "frames": MAIN}]
    blocks = [{"size": 512, "state": "active_allocated", "history": history}]
    (line,) = report_on(saved(tmp_path, {"segments": [segment(blocks=blocks)]})).devices[0].lines
    assert (line.function, line.line, line.size_bytes) == ("main", 7, 512)


def test_each_used_device_is_reported_and_the_verdict_is_on_the_fullest(tmp_path):
    allocator = Allocator()
    allocator.alloc(30 * MIB)
    (large,) = allocator.snapshot()["segments"]
    segments = [segment(), large | {"device": 2}]
    traces = [[], [], allocator.entries, []]
    report = report_on(saved(tmp_path, {"segments": segments, "device_traces": traces}))
    assert [(x.index, x.entries) for x in report.devices] == [(0, 0), (2, 2)]
    assert report.verdict == "Device 2 peaked at 31.5 MB."


@pytest.mark.parametrize("snapshot", [[], with_entries()])
def test_a_snapshot_of_nothing_says_so(tmp_path, snapshot):
    assert "is empty" in report_on(saved(tmp_path, snapshot)).verdict


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_runs_nothing(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"Python objects \(\w+\.mkdir\)"):
        report_on(saved(tmp_path, pickle.dumps({"segments": [MakesAFolder()]}, protocol)))
    assert not (tmp_path / "made").exists()


ALLOC = {"action": "alloc", "addr": 1, "size": 1}
OTHER = "one of other data"
REFUSED = {
    "empty": (b"", "is empty"),
    "text": (b"epoch 1", "no binary pickle"),
    "cut": (REAL[:5000], "cut short"),
    "cut gzip": (gzip.compress(REAL)[:500], "gzip file that is damaged"),
    "gzip twice": (gzip.compress(gzip.compress(REAL)), "no binary pickle"),
    "checkpoint": (zipped(), "checkpoint from torch.save"),
    "old checkpoint": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "checkpoint from torch.save"),
    "other data": ({"lr": 0.1}, "no segments"),
    "huge memo index": (START + b"]r\xff\xff\xff\x7f.", OTHER),
    "huge memo index as text": (START + b"]p4000000000\n.", OTHER),
    "missing memo": (START + b"j\xff\xff\xff\xff.", "damaged pickle"),
    "huge text": (START + b"X\xff\xff\xff\xffabc.", "damaged pickle"),
    "huge bytes": (START + b"\x96" + struct.pack("<Q", 2**40) + b".", OTHER),
    "huge frame": (START + b"\x95" + struct.pack("<Q", 2**40) + b"].", "damaged pickle"),
    "huge number": ([segment(address=10**5000)], OTHER),
    "persistent id": (START + b"NQ.", OTHER),
    "extension": (START + b"\x82\x01.", OTHER),
    "deep lists": (START + b"]" * 200_000 + b"a" * 199_999 + b".", "no segments"),
    "deep tuple as a key": (START + b"})" + b"\x85" * 200_000 + b"Ns.", OTHER),
    "doubled tuple as a key": (START + b"})" + b"q\x00h\x00\x86" * 99 + b"Ns.", OTHER),
    "doubled lists": ({"segments": doubled(99)}, r"segments\[0\]: Expected `object`"),
    "doubled frames": (with_frames(doubled(99)), "a frame that has no name"),
    "within itself": (within_itself(), r"segments\[0\]: Expected `object`"),
    "shared blocks": ([segment()] * 9, "used before"),
    "shared traces": ({"segments": [], "device_traces": [[ALLOC]] * 9}, "used before"),
    "many devices": ([segment(device=999)], "more than 256 devices"),
    "negative size": (with_entries(ALLOC | {"size": -1}), r"traces\[0\]\[0\].size: Expected"),
    "wrong type": ([segment(total_size="2 kB")], "total_size: Expected `int`, got `str`"),
    "no state": ([segment(blocks=[{"size": 1, "state": "?"}])], "no known state"),
    "too large a block": ([segment(total_size=8)], "outside its segment"),
    "frames as text": (with_frames("main"), "frames that are no list"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_another_file_is_refused_with_the_cause_and_the_fix(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(InputError, match=cause) as refusal:
        report_on(saved(tmp_path, content))
    assert "_dump_snapshot()" in str(refusal.value) and len(str(refusal.value)) < 500


def test_a_frame_that_ends_inside_an_opcode_hides_nothing_from_the_check():
    """Read by frames, the number would take the text's head, and its content would be opcodes."""
    data = START + b"\x95" + struct.pack("<Q", 3) + b"J\x01\x00" + b"\x00\x00\x8c\x02N.."
    try:
        loaded = plain_pickle.load_plain(data)
    except BadSnapshot:  # by a Python that checks the frames
        loaded = "refused"
    assert loaded in ("N.", "refused")


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    os.truncate(path := saved(tmp_path, b""), reader.MAX_BYTES + 1)
    with pytest.raises(InputError, match=r"limit for a snapshot is 2\.00 GB.*max_entries"):
        report_on(path)


@pytest.mark.parametrize(
    "content", [gzip.compress(START + b"N" * 10**7), START + b"]" * 10**5 + b"."], ids=len
)
def test_a_small_file_that_would_fill_the_memory_is_refused(content):
    with pytest.raises(BadSnapshot, match=r"10\.0 MB of free memory"):
        reader.read_snapshot(io.BytesIO(content), len(content), 10**7)


def test_a_changed_or_cut_file_gives_a_report_or_a_refusal(tmp_path):
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        changed = bytearray(REAL[: chance.choice([len(REAL)] * 9 + [chance.randrange(2, 9999)])])
        changed[chance.randrange(len(changed))] = chance.randrange(256)
        try:
            outcomes.add(report_on(saved(tmp_path, bytes(changed))).kind)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"snapshot", "refused"}
