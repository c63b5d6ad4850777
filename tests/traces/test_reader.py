"""The streaming reader against `json`, and on files as people save them and torch breaks them."""

import codecs
import gzip
import json
import zlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trace_builder import Builder, read, small_gpu_trace

import stepwatch
from stepwatch.traces.document import Document
from stepwatch.traces.errors import MAX_DEPTH, MAX_VALUE_BYTES, Damage, Unreadable

CHUNK_SIZES = st.integers(1, 300) | st.sampled_from([1000, 5000, 1 << 19])
TRICKY = st.lists(
    st.sampled_from(['"', "\\", "},{", '}, {"', "]", "[", '"ph":', "traceEvents", "\n", "ö", "😀"])
    | st.text(max_size=3),
    max_size=4,
).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(-1e9, 1e9) | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=8,
)
EVENTS = st.lists(
    st.fixed_dictionaries({"ph": st.just("X"), "name": TRICKY}, optional={"args": VALUES}),
    min_size=1,
    max_size=12,
)
STYLES = st.fixed_dictionaries(
    {
        "indent": st.sampled_from([None, 0, 2, "\t"]),
        "separators": st.sampled_from([(",", ":"), (", ", ": "), (" ,\r\n", " : ")]),
        "ensure_ascii": st.booleans(),
        "sort_keys": st.booleans(),
    }
)


def streamed(text, chunk_size, batch_size):
    damage = Damage()
    chunks = (text[at : at + chunk_size] for at in range(0, len(text), chunk_size))
    document = Document(chunks, msgspec.json.decode, damage, batch_size)
    return [event for batch in document.batches() for event in batch], document.metadata, damage


@settings(max_examples=300)
@given(EVENTS, VALUES, VALUES, STYLES, CHUNK_SIZES, CHUNK_SIZES, st.booleans())
def test_any_chunk_size_gives_what_json_does(events, before, after, style, chunk, batch, is_bare):
    document = {"distributedInfo": before, "traceEvents": events, "deviceProperties": after}
    text = json.dumps(events if is_bare else document, **style).encode()
    found, metadata, damage = streamed(text, chunk, batch)
    assert found == (json.loads(text) if is_bare else json.loads(text)["traceEvents"])
    assert damage == Damage()
    expected = {} if is_bare else {"distributedInfo": before, "deviceProperties": after}
    assert {key: json.loads(value) for key, value in metadata.items()} == expected


@settings(max_examples=300)
@given(EVENTS, STYLES, CHUNK_SIZES, st.floats(0, 1))
def test_a_cut_anywhere_keeps_exactly_the_whole_events(events, style, size, where):
    text, ends = b'{"traceEvents": [', []
    start = len(text)
    for event in events:
        text += b",\n" * bool(ends) + json.dumps(event, **style).encode()
        ends.append(len(text))
    text += b'], "traceName": "x"}'
    cut = start + int(where * (len(text) - 1 - start))
    found, _, damage = streamed(text[:cut], size, size)
    assert found == events[: sum(end <= cut for end in ends)]
    assert damage == Damage(is_cut_short=True, lacks_events=cut <= ends[-1])


@given(
    st.lists(st.tuples(st.integers(0, 18 * 10**17), st.integers(0, 10**13)), min_size=1),
    CHUNK_SIZES,
)
def test_times_are_exact_to_the_nanosecond(times, size):
    def us(ns):
        return f"{ns // 1000}.{ns % 1000:03}".removesuffix(".000")

    events = ",".join(f'{{"ph":"X","name":"a","ts":{us(ts)},"dur":{us(dur)}}}' for ts, dur in times)
    host = read(f"[{events}]".encode(), chunk_bytes=size).host
    assert list(zip(host.start_ns, host.end_ns - host.start_ns, strict=True)) == times


def reported(tmp_path, content, name="trace.json"):
    (tmp_path / name).write_bytes(content)
    report = stepwatch.report_traces(tmp_path / name).to_dict()
    del report["traces"][0]["file"]
    return report


DOCUMENT = small_gpu_trace().document()
CLEAN = json.dumps(DOCUMENT, indent=2, ensure_ascii=False).encode()
SAVED_AS = {
    "byte-order mark": codecs.BOM_UTF8 + CLEAN,
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "minified": json.dumps(DOCUMENT, separators=(",", ":")).encode(),
    "keys sorted": json.dumps(DOCUMENT, sort_keys=True).encode(),
    "rank last": json.dumps(dict(reversed(DOCUMENT.items()))).encode(),
    "events reversed": json.dumps(
        DOCUMENT | {"traceEvents": DOCUMENT["traceEvents"][::-1]}
    ).encode(),
    "blank lines": b"\n" * 3000 + CLEAN + b"\n" * 3000,
    "gzip": gzip.compress(codecs.BOM_UTF8 + CLEAN),
    "gzip twice": gzip.compress(gzip.compress(CLEAN)),
    "gzip in parts, padded": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]) + b"\0\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("name", ["trace.json.gz", "größe [1].TXT"])
def test_how_a_file_was_saved_makes_no_difference(tmp_path, form, name):
    assert reported(tmp_path, SAVED_AS[form], name) == reported(tmp_path, CLEAN)


@pytest.mark.parametrize("size", [1, 7, 100])
@pytest.mark.parametrize("form", SAVED_AS)
def test_unpacking_and_decoding_work_across_chunks(form, size):
    columns = read(SAVED_AS[form], chunk_bytes=size)
    assert (columns.events, columns.rank, columns.damage) == (18, 3, Damage())
    assert "größe {a},{b}" in {label.name for label in columns.labels}


@pytest.mark.parametrize("style", [{"indent": 2}, {"separators": (",", ":")}, {"sort_keys": True}])
@pytest.mark.parametrize(
    ("written", "name", "fault"),
    [
        (b'say "hi"', 'say "hi"', "a bare quote"),
        (b'5" disk', '5" disk', "a bare quote"),
        (b'{"a": {"b": "c"}}', '{"a": {"b": "c"}}', "a bare quote"),
        (b'q", "x', 'q", "x', "a bare quote"),
        (b"a\tb\nc\x01", "a\tb\nc\x01", "a control character"),
        (b"caf\xe9", "caf\ufffd", "invalid UTF-8"),
        (b"half \\ud800", "half \ufffd", "invalid UTF-8"),
        (b"C:\\data", "C:\\data", "a bare backslash"),
        (b"end\\", "end\\", "a bare backslash"),
    ],
)
def test_names_that_torch_breaks_are_repaired(tmp_path, style, written, name, fault):
    text = json.dumps(DOCUMENT, **style).encode()
    report = reported(tmp_path, text.replace(b"aten::mm", written))
    clean = reported(tmp_path, text.replace(b'"aten::mm"', json.dumps(name).encode()))
    assert report["notes"].pop(0) == f"Invalid JSON was repaired in 3 places: {fault}."
    assert report == clean


@pytest.mark.parametrize("word", [b"NaN", b"-nan", b"inf", b"-Infinity", b"N/A", b""])
def test_values_that_are_no_json_are_repaired(tmp_path, word):
    broken = CLEAN.replace(b'"correlation"', b'"occupancy": %b, "correlation"' % word)
    report = reported(tmp_path, broken.replace(b'"schemaVersion": 1', b'"schemaVersion": ' + word))
    assert "repaired in 7 places: a value such as NaN" in report["notes"].pop(0)
    assert report == reported(tmp_path, CLEAN)


def test_junk_costs_only_the_event_that_it_is_in():
    columns = read(CLEAN.replace(b'"dur": 20.5', b'"d\x00\x9f]{ 20.5', 1))
    assert (columns.events, columns.rank, columns.damage) == (17, 3, Damage(skipped=1))


def test_events_with_no_usable_time_are_left_out_with_a_note(tmp_path):
    trace = Builder()
    trace.operator("kept", 0, 5)
    for times in ({"ts": None}, {"dur": -1}, {"ts": 1e300}, {"dur": "soon"}, {"ts": 10**30}):
        trace.events.append(trace.events[0] | {"name": "dropped"} | times)
    report = reported(tmp_path, json.dumps(trace.document()).encode())
    assert [each["name"] for each in report["traces"][0]["operators"]] == ["kept"]
    assert "Figures leave out 5 events with no usable time." in report["notes"]


def test_arguments_of_unexpected_types_cost_nothing():
    trace = Builder()
    trace.operator("a", 0, 5, size=[1, 2], dtype=3, bytes="many", correlation=7)
    trace.events += [trace.events[0] | {"args": None, "tid": [1]}, 5, None]
    columns = read(json.dumps(trace.document()).encode())
    assert (columns.events, columns.host.correlation.tolist()) == (4, [7, 0])


@pytest.mark.parametrize("share", [0.5, 0.8, 0.99])
def test_a_cut_gzip_stream_gives_all_that_can_be_unpacked(share):
    packed = gzip.compress(CLEAN)
    packed = packed[: int(len(packed) * share)]
    columns = read(packed)
    assert columns.damage == Damage(is_cut_short=True, lacks_events=share < 0.9)
    assert 0 < columns.events == read(zlib.decompressobj(31).decompress(packed)).events


def test_a_wrong_checksum_is_noted(tmp_path):
    report = reported(tmp_path, gzip.compress(CLEAN)[:-8] + bytes(8))
    assert report["traces"][0]["events"] == 18
    assert "gzip stream is damaged" in report["notes"][0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b'{"lr": 0.1}', "JSON with no list of traceEvents"),
        (b'{"traceEvents": 3}', "JSON with no list of traceEvents"),
        (b'{"traceEvents": [1, 2]}', "something other than events"),
        (b"[]", "something other than events"),
        (b'[{"id": 1}]', "something other than events"),
        (b"epoch 1: loss 0.5", "text that is no JSON"),
        (bytes(range(256)) * 9, "a binary file"),
        (b"PK\x03\x04 and so on", "packed with zip"),
        (CLEAN[:30], "cut short before its first event"),
        (gzip.compress(CLEAN)[:12], "cut short before its first event"),
    ],
)
def test_other_files_are_refused_with_the_cause(content, cause):
    with pytest.raises(Unreadable, match=cause):
        read(content)


def with_argument(value, at=5):
    events = [json.dumps(event) for event in DOCUMENT["traceEvents"] * 20]
    events.insert(at, f'{{"ph": "X", "args": {{"x": {value}}}}}')
    return f"[{','.join(events)}]".encode()


@pytest.mark.parametrize("at", [0, 200, 360])
@pytest.mark.parametrize(("opener", "closer"), [("[", "]"), ('{"key":' + " " * 40, "}")])
def test_the_limit_on_nesting_is_exact(opener, closer, at):
    def nested(depth):
        return with_argument(opener * (depth - 2) + "1" + closer * (depth - 2), at)

    assert read(nested(MAX_DEPTH)).events == 361
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(Unreadable, match=f"deeper than {MAX_DEPTH}"):
            read(nested(depth))


def test_brackets_in_strings_are_no_nesting():
    assert read(with_argument(json.dumps("[{" * 5000))).events == 361


def test_the_limit_on_an_event_is_kept():
    assert read(with_argument(f'"{"x" * (MAX_VALUE_BYTES - 100)}"')).events == 361
    with pytest.raises(Unreadable, match="larger than 16 MB"):
        read(with_argument(f'"{"x" * MAX_VALUE_BYTES}"'))


@pytest.mark.parametrize(
    "start", [b"", b"{", b'{"traceEvents": [', CLEAN[: CLEAN.index(b"},") + 2]]
)
def test_endless_white_space_is_refused_just_past_the_limit(start):
    chunks = iter([start, *[b" \n" * 500_000] * 1600])
    with pytest.raises(Unreadable, match="more than 16 MB of white space"):
        list(Document(chunks, msgspec.json.decode, Damage(), 1 << 19).batches())
    assert len(list(chunks)) > 1500
    assert read(b" " * (MAX_VALUE_BYTES - 1) + CLEAN).events == read(CLEAN).events


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)),
            st.integers(0, 9),
            st.binary(max_size=3) | st.sampled_from([b'"', b"{", b"]", b"9" * 20, b"-", b"e9"]),
        ),
        max_size=4,
    )
)
def test_damage_of_any_kind_gives_a_report_or_a_cause(edits):
    from stepwatch.analysis.reports.one_trace import reduce_trace
    from stepwatch.analysis.reports.traces import combine
    from stepwatch.analysis.trace.trace_data import TraceData
    from stepwatch.render.json import as_json

    text = CLEAN
    for at, length, new in edits:
        text = text[:at] + new + text[at + length :]
    try:
        columns = read(text)
    except Unreadable as error:
        assert str(error).startswith(("is ", "holds "))
    else:
        report = json.loads(as_json(combine([reduce_trace(TraceData(columns))], [])))
        assert all(0 <= x["self_s"] <= x["total_s"] for x in report["traces"][0]["operators"])


@pytest.mark.parametrize("value", [b'"say /"hi/""', b"{'lr': 0.1, 'x': None}", b'"{/"a/": 1}"'])
def test_broken_metadata_costs_only_itself(value):
    columns = read(CLEAN.replace(b'"schemaVersion": 1', b'"config": ' + value))
    assert (columns.events, columns.rank, columns.damage.repaired) == (18, 3, 1)


def test_a_cut_after_the_events_costs_no_finding(tmp_path):
    report = reported(tmp_path, CLEAN[:-1])
    assert "after its events" in report["notes"].pop(0)
    assert report == reported(tmp_path, CLEAN) and report["findings"]
