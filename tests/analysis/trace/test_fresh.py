"""Traces that the installed torch writes, against its own tables and counters."""

import inspect
import time

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional
from torch.profiler import profile, record_function, schedule
from torch.utils.flop_counter import FlopCounterMode

import stepwatch

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.randn(3, 8, 8)


def train(path, dataset=None, closure=False, **options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(2), nn.Linear(36, 32), layer
    )
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(dataset or torch.randn(16, 3, 8, 8), batch_size=4)

    def passes():
        with record_function("model"):
            loss = model(x).square().mean()
        loss.backward()

    with profile(schedule=schedule(wait=0, warmup=1, active=3, repeat=1), **options) as profiler:
        for x in loader:  # noqa: B007
            optimizer.step(passes if closure else passes())
            optimizer.zero_grad()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return profiler


@pytest.mark.parametrize("by_shape", [False, True])
def test_the_operator_table_is_that_of_key_averages(tmp_path, by_shape):
    path = tmp_path / "trace.json"
    profiler = train(path, record_shapes=by_shape, profile_memory=True)
    report = stepwatch.report_traces(path, by="shape" if by_shape else "name")
    ours = {(each.name, each.group or "[]"): each for each in report.traces[0].operators}
    theirs = {
        (each.key, str(each.input_shapes or [])): each
        for each in profiler.key_averages(group_by_input_shape=by_shape)
        if each.key != "[memory]"
    }
    if by_shape:  # torch's table has no shapes for a list of tensors
        ours, theirs = (
            {k: v for k, v in x.items() if k[0] not in ("aten::stack", "aten::cat")}
            for x in (ours, theirs)
        )
    assert {key: x.calls for key, x in ours.items()} == {key: x.count for key, x in theirs.items()}
    for key, each in theirs.items():
        assert ours[key].self_s * 1e6 == pytest.approx(each.self_cpu_time_total, rel=1e-4), key
        assert ours[key].total_s * 1e6 == pytest.approx(each.cpu_time_total, rel=1e-4), key
        if torch.__version__ >= "2.13":  # 2.9 rounds the times by which it places allocations
            assert ours[key].memory_bytes == each.cpu_memory_usage, key
            assert ours[key].self_memory_bytes == each.self_cpu_memory_usage, key


def test_python_frames_change_no_operator(tmp_path):
    profiler = train(tmp_path / "trace.json", with_stack=True)
    ours = stepwatch.report_traces(tmp_path / "trace.json").traces[0].operators
    theirs = {x.key: x for x in profiler.key_averages() if x.key.startswith("aten::")}
    assert {x.name: (x.calls, x.self_s * 1e6) for x in ours if x.name.startswith("aten::")} == {
        key: (x.count, pytest.approx(x.self_cpu_time_total, rel=1e-4)) for key, x in theirs.items()
    }


def weights(*shape):
    return torch.randn(*shape, requires_grad=True)


COUNTED = {
    "linear": lambda: functional.linear(weights(2, 5, 7), weights(3, 7), weights(3)),
    "batched": lambda: torch.baddbmm(weights(1), weights(3, 40, 50), weights(3, 50, 60)),
    "einsum": lambda: torch.einsum("bij,bjk->bik", weights(2, 3, 4), weights(2, 4, 5)),
    "conv1d": lambda: functional.conv1d(torch.randn(2, 4, 19), weights(6, 4, 3), stride=2),
    "conv2d": lambda: functional.conv2d(
        weights(2, 4, 9, 12), weights(6, 4, 3, 2), None, (2, 1), 1, 2
    ),
    "conv3d": lambda: functional.conv3d(
        weights(1, 2, 5, 5, 5), weights(3, 2, 3, 3, 3), padding="same"
    ),
    "transposed": lambda: functional.conv_transpose2d(
        weights(2, 4, 5, 5), weights(4, 3, 3, 3), stride=2
    ),
}


def flops_in_a_trace(tmp_path, compute):
    with profile(record_shapes=True) as profiler:
        compute().sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    return stepwatch.report_traces(tmp_path / "trace.json").traces[0]


@pytest.mark.parametrize("case", COUNTED)
def test_flops_are_those_of_torchs_counter(tmp_path, case):
    with FlopCounterMode(display=False) as counter:
        COUNTED[case]().sum().backward()
    assert flops_in_a_trace(tmp_path, COUNTED[case]).flops == counter.get_total_flops() > 0


def test_flops_of_grouped_convolutions_and_attention(tmp_path):
    grouped = flops_in_a_trace(
        tmp_path, lambda: functional.conv2d(weights(1, 8, 5, 5), weights(8, 2, 3, 3), groups=4)
    )
    assert grouped.flops == 3 * 2 * (8 * 3 * 3) * (2 * 3 * 3)
    query, key = weights(2, 3, 10, 8), weights(2, 3, 20, 8)
    trace = flops_in_a_trace(
        tmp_path, lambda: functional.scaled_dot_product_attention(query, key, key)
    )
    forward = next(x for x in trace.operators if x.name == "aten::scaled_dot_product_attention")
    assert forward.flops == 2 * 2 * (2 * 3 * 10 * 20 * 8) and trace.flops == 3.5 * forward.flops
    inner = next(x for x in trace.operators if x.name.endswith("attention_for_cpu"))
    assert inner.flops == forward.flops
    assert forward.flops_per_s == forward.flops / forward.total_s


@pytest.mark.parametrize("closure", [False, True])
def test_phases_add_up_and_a_closure_is_not_the_optimizer(tmp_path, closure):
    train(tmp_path / "trace.json", closure=closure)
    (trace,) = stepwatch.report_traces(tmp_path / "trace.json").traces
    total_s = {each.name: each.total_s for each in trace.operators}
    nodes_s = sum(s for name, s in total_s.items() if name.startswith("autograd::engine"))
    assert [each.number for each in trace.step_phases] == [1, 2, 3]
    for step in trace.step_phases:
        assert sum(step.phases.values()) == pytest.approx(step.total_s)
        assert all(step.phases[name] > 0 for name in ("data", "forward", "backward", "optimizer"))
    assert trace.phases["forward"].total_s > total_s["model"]
    assert trace.phases["backward"].total_s > nodes_s
    own_s = total_s["Optimizer.step#AdamW.step"] - closure * (total_s["model"] + nodes_s)
    assert trace.phases["optimizer"].total_s <= own_s + 1e-9


def test_a_slow_dataset_is_named(tmp_path):
    train(tmp_path / "trace.json", Slow(), with_stack=True)
    finding = stepwatch.report_traces(tmp_path / "trace.json").findings[0]
    assert (finding.kind, finding.where.function) == ("input", "__getitem__")
    assert finding.where.file.endswith("test_fresh.py") and "num_workers" in finding.advice


def test_backward_operators_belong_to_their_forward_module_and_stack(tmp_path):
    train(tmp_path / "trace.json", with_stack=True, record_shapes=True)
    trace = stepwatch.load_trace(tmp_path / "trace.json")
    for by, expected in (("module", "Sequential_0.Conv2d_0"), ("stack", "nn.Module: Conv2d_0")):
        table = trace.operators(by=by)
        for name in ("aten::convolution", "aten::convolution_backward"):
            (group,) = (g for n, g in zip(table["name"], table["group"], strict=True) if n == name)
            assert expected in group
    modules = {each.path: each for each in trace.report().traces[0].modules}
    linear, whole = modules["Sequential_0.Linear_0"], modules["Sequential_0"]
    assert (linear.calls, linear.flops) == (3, 3 * 3 * 2 * (4 * 8) * 36 * 32)
    inner = [each for each in modules.values() if each.parent == "Sequential_0"]
    assert whole.backward_s == pytest.approx(sum(each.backward_s for each in inner))
    assert whole.flops == sum(each.flops for each in inner)


def test_names_that_this_torch_writes_unescaped(tmp_path):
    names = ['say "hi"', 'x": 1', '},{"', '{"k": "v", "ts": 1}']
    with profile() as profiler:
        for name in names:
            with record_function(name):
                pass
    profiler.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    if torch.__version__ >= "2.14":
        names = [name.replace('"', "'") for name in names]  # as it writes them
    assert set(stepwatch.load_trace(tmp_path / "trace.json.gz").operators()["name"]) == set(names)


def test_a_real_late_rank_is_named_with_its_phase(workspace):
    script = """
    import time, torch, torch.distributed as dist
    from torch.profiler import profile, schedule

    def main(rank):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with profile(schedule=schedule(wait=1, warmup=1, active=4, repeat=1)) as profiler:
            for _ in range(6):
                time.sleep(0.2 * rank)
                model(torch.randn(4, 8)).sum().backward()
                optimizer.step()
                profiler.step()
        profiler.export_chrome_trace(f"rank{rank}.json")

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    done = workspace.python(workspace.write(script), GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    report = stepwatch.report_traces(workspace.folder / "rank*.json")
    top = report.findings[0]
    assert (top.kind, top.rank) == ("straggler", 1) and "'forward'" in top.evidence
    assert top.saving_share > 0.7 and report.traces[0].phases["sync"].share > 0.7
    assert [(x.name, x.calls) for x in report.collectives] == [("all_reduce", 4)]


@pytest.mark.skipif(
    "use_python_export" not in inspect.signature(profile.export_chrome_trace).parameters,
    reason="this torch has one exporter",
)
def test_torchs_python_exporter_gives_the_same_memory(tmp_path):
    peaks = []
    for use_python in (False, True):
        with profile(profile_memory=True) as profiler:
            torch.ones(1000).sum()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"), use_python_export=use_python)
        (memory,) = stepwatch.report_traces(tmp_path / "trace.json").traces[0].memory
        peaks.append(memory.peak_bytes - memory.earlier_bytes)
    assert peaks == [4004, 4004]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_block_stays_under_its_model(tmp_path, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Linear(4, 4)

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=reentrant)

    model = Model()
    with profile(with_stack=True) as profiler:
        model(weights(2, 4)).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    modules = stepwatch.report_traces(tmp_path / "trace.json").traces[0].modules
    assert [(x.path, x.calls, x.backward_s > 0) for x in modules] == [
        ("Model_0", 1, True),
        ("Model_0.Linear_0", 1, True),
    ]
