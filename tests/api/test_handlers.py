"""What a handler is given, and what can't go wrong because of one."""

import gzip
import json
import pickle
import re
import threading

import fsspec
import pytest
import torch
from harness import notes_of
from window_parts import Trainer, calls, names_in, plan

import stepwatch

NAMES = ['say "größe"', "a\\b\tc\n", "漢字 😀", "stepwatch~41", "x" * 300, "a;b"]


@pytest.fixture
def window(recorded):
    def take(**options):
        trainer, windows = Trainer(), []
        with recorded(schedule=plan(), on_trace_ready=windows.append, **options):
            for x in trainer.batches(4):
                for name in NAMES:
                    with stepwatch.span(name), torch.profiler.record_function(f"own {name}"):
                        x.sin()
                trainer.step(x)
        return windows[0]

    return take


@pytest.mark.process
def test_any_name_survives_in_strict_json(window):
    taken = window()
    found, table = names_in(taken.path), calls(taken.key_averages())
    for name in NAMES:
        assert found.count(name) == found.count(f"own {name}") == table[name] == 2
    assert re.fullmatch(r"[\w.-]{1,60}\.pt\.trace\.json", taken.path.name)


@pytest.mark.process
def test_the_table_takes_torchs_keys_and_ours(window):
    averages = window(record_shapes=True, profile_memory=True).key_averages()
    product = next(each for each in averages if each.key == "aten::addmm")
    assert product.cpu_time_total > product.self_cpu_time_total > 1  # microseconds
    assert (product.flops, product.self_cpu_memory_usage) == (2 * 2 * 2 * 4 * 5, 2 * 40)
    for key in ("cpu_time_total", "total_s", "cpu_time"):
        assert averages.table(sort_by=key, row_limit=1).splitlines()[1].startswith("ProfilerStep*")
    assert len(averages.table("self_cuda_time_total", -1).splitlines()) == len(averages) + 1
    with pytest.raises(ValueError, match="sort_by can't be 'speed'"):
        averages.table(sort_by="speed")


@pytest.mark.process
def test_grouping_by_shape_and_stack(window):
    taken = window(record_shapes=True, with_stack=True)
    rows = [x for x in taken.key_averages(True, group_by_stack_n=2) if x.key == "aten::addmm"]
    assert sorted(each.input_shapes[2] for each in rows) == [[4, 1], [4, 4]]
    assert all(len(each.stack) == 2 and "linear" in each.stack[0] for each in rows)


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.process
def test_stacks_are_real_folded_ones(window, tmp_path, with_stack):
    taken = window(with_stack=with_stack)
    taken.export_stacks(tmp_path / "stacks.txt")
    lines = [line.rpartition(" ") for line in (tmp_path / "stacks.txt").read_text().splitlines()]
    outer = "window_parts.py" if with_stack else "ProfilerStep*;aten::linear"
    assert any(outer in stack and stack.endswith(";aten::addmm") for stack, _, _ in lines)
    total_us = sum(each.self_cpu_time_total for each in taken.key_averages())
    assert sum(int(value) for _, _, value in lines) == pytest.approx(total_us, abs=len(lines) + 100)
    with pytest.raises(ValueError, match="has no self_cuda_time_total"):
        taken.export_stacks(tmp_path / "stacks.txt", "self_cuda_time_total")


@pytest.mark.process
def test_stacks_with_loader_workers_and_an_import_in_the_window(recorded):
    trainer = Trainer()
    with recorded(operators=True, with_stack=True) as profiler:
        import this  # noqa: F401

        for x in trainer.batches(3, num_workers=1):
            trainer.step(x)
    assert calls(profiler.key_averages())["aten::addmm"] == 6


@pytest.mark.process
def test_training_never_waits_for_a_handler_and_the_exit_does(recorded):
    trained, seen = threading.Event(), []

    def handler(window):
        seen.append((trained.wait(60), threading.get_ident(), window.step_num))

    with recorded(schedule=plan(repeat=3), on_trace_ready=handler):
        Trainer().fit(12)
        trained.set()
    assert [(waited, step) for waited, _, step in seen] == [(True, 3), (True, 6), (True, 9)]
    assert threading.get_ident() not in {thread for _, thread, _ in seen}


@pytest.mark.process
def test_a_handler_that_raises_is_reported_and_called_again(recorded, capfd):
    def handler(window):
        raise (SystemExit if window.step_num == 3 else KeyError)("oops")

    with recorded(schedule=plan(repeat=2), on_trace_ready=handler) as profiler:
        Trainer().fit(8)
    report = profiler.report()
    assert (report.steps.count, report.windows.captured) == (8, 2)
    assert "on_trace_ready raised SystemExit" in capfd.readouterr().err
    assert re.search(r"KeyError: 'oops' at .*test_handlers.py:\d+", notes_of(report))


@pytest.mark.process
def test_the_training_process_never_builds_torchs_events(recorded, monkeypatch):
    monkeypatch.setattr(torch.autograd.profiler.profile, "_parse_kineto_results", pytest.fail)
    with recorded(
        schedule=plan(), with_stack=True, on_trace_ready=stepwatch.print_table()
    ) as profiler:
        Trainer().fit(4)
    assert "aten::addmm" in profiler.key_averages().table()


@pytest.mark.process
def test_the_ready_handlers(window, tmp_path, capsys):
    taken = window()
    handlers = [
        stepwatch.print_table("count", 2),
        stepwatch.save_traces(tmp_path / "a", worker_name="größe/" * 50),
        stepwatch.save_traces(tmp_path / "b", use_gzip=True),
        stepwatch.save_traces("memory://saved"),
    ]
    for handler in pickle.loads(pickle.dumps(handlers)):
        handler(taken)
    torch.profiler.tensorboard_trace_handler(str(tmp_path / "c"))(taken)
    assert capsys.readouterr().out.startswith("Operators in steps 1 to 2, rank 0\nOperator ")
    saved = [path.read_bytes() for path in tmp_path.glob("[ac]/*.pt.trace.json")]
    saved += [gzip.decompress(path.read_bytes()) for path in tmp_path.glob("b/*.pt.trace.json.gz")]
    saved += fsspec.filesystem("memory").cat("/saved/*.pt.trace.json").values()
    fsspec.filesystem("memory").rm("/saved", recursive=True)
    assert saved == [taken.path.read_bytes()] * 4


@pytest.mark.parametrize("folder", ["/proc/nowhere", "nonsense://bucket"])
def test_a_bad_destination_is_refused_at_once(folder):
    with pytest.raises(ValueError, match="can't write to"):
        stepwatch.save_traces(folder)


@pytest.mark.process
def test_a_report_needs_no_summaries_and_survives_a_lost_trace(recorded):
    with recorded(schedule=plan(repeat=2), peak_flops=1e9) as profiler:
        Trainer().fit(30)
    whole = profiler.report()
    assert whole.windows.flops_per_step == 2 * (2 * 4 * 4 * 2 + 2 * 4 * 3)
    assert whole.windows.utilization == whole.windows.flops_per_s / 1e9
    for summary in (profiler.out / "windows").glob(".*"):
        summary.write_bytes(b"\x00junk")
    assert profiler.report() == whole
    next((profiler.out / "windows").glob("*.json")).unlink()
    assert len(json.loads(json.dumps(profiler.report().to_dict()))["windows"]["kept"]) == 1
