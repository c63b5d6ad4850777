"""Device figures and findings, on simulated GPU traces."""

import pytest
from trace_builder import ALL_REDUCE, AUTOGRAD, FETCH, Builder, report_on, savings

from stepwatch.analysis.trace.kernel_names import short_name


def steps(build, count=4, length=10_000):
    trace = Builder()
    for number in range(count):
        trace.step(number, number * length, (number + 1) * length)
        build(trace, number * length)
    return trace


def us(figures, *names):
    return [round(getattr(figures, name) * 1e6, 3) for name in names]


def test_busy_time_is_split_once(tmp_path):
    trace = Builder()
    trace.kernel(1, 10, 50)
    trace.kernel(2, 20, 60, stream=8)
    trace.kernel(3, 40, 100, ALL_REDUCE, stream=9)
    trace.copy("Memcpy HtoD (Pinned -> Device)", (4, 5), 90, 120, 3000)
    trace.kernel(190, 200, 210)
    trace.add("gpu_user_annotation", "ProfilerStep#1", 0, 900, 7, 0)
    trace.add("cuda_sync", "Stream Sync", 0, 900, 7, 0)
    (summary,) = report_on(tmp_path, trace).traces
    device = summary.device
    assert us(device, "span_s", "busy_s", "idle_s", "compute_s") == [200, 120, 80, 60]
    assert us(device, "communication_s", "overlap_s", "exposed_communication_s") == [60, 20, 40]
    assert us(device, "copy_s", "exposed_copy_s") == [30, 20]
    assert us(device.idle, "launch_s", "other_s") == [70, 10]
    assert us(device.launch_delay, "median_s", "max_s") == [14, 37]
    assert (summary.steps, summary.copies[0].bytes_per_s) == (0, pytest.approx(1e8))
    assert [(x.calls, x.is_communication) for x in summary.kernels] == [(3, False), (1, True)]


def test_each_device_has_figures_of_its_own(tmp_path):
    trace = Builder()
    trace.kernel(1, 10, 50)
    trace.kernel(2, 30, 100, ALL_REDUCE, device=1)
    (summary,) = report_on(tmp_path, trace).traces
    assert [(x.index, *us(x, "busy_s", "overlap_s")) for x in summary.devices] == [
        (0, 40, 0),
        (1, 70, 0),
    ]
    assert us(summary.device, "busy_s") == [90]


def test_a_kernel_counts_once_for_the_operator_that_launched_it(tmp_path):
    trace = Builder()
    trace.operator("aten::linear", 0, 50, **{"External id": 1})
    trace.operator("aten::addmm", 10, 40, **{"External id": 2})
    trace.operator("aten::relu", 60, 70, **{"External id": 3})
    trace.kernel(20, 100, 130, **{"External id": 2})
    graph = trace.call("cudaGraphLaunch", 42, 45)
    trace.add("kernel", "a", 130, 132, 7, 0, correlation=graph)
    trace.add("kernel", "b", 132, 135, 7, 0, correlation=graph)
    trace.kernel(65, 140, 147, tid=999, **{"External id": 3})  # a thread id of another kind
    trace.kernel(None, 150, 160)
    report = report_on(tmp_path, trace)
    found = {x.name: us(x, "device_s", "self_device_s") for x in report.traces[0].operators}
    assert {name: times for name, times in found.items() if any(times)} == {
        "aten::linear": [35, 5],
        "aten::addmm": [30, 30],
        "aten::relu": [7, 7],
    }
    assert any("No operator was recorded for 1 of 5" in note for note in report.notes)


def test_a_correlation_in_place_of_the_operators_id_does_not_mislead(tmp_path):
    trace = Builder()
    trace.annotation("outer", 0, 50, **{"External id": 1})
    trace.operator("aten::mm", 10, 40, **{"External id": 2})
    trace.kernel(20, 100, 130, **{"External id": 1})
    assert report_on(tmp_path, trace).traces[0].kernels[0].operator == "aten::mm"


def test_device_time_goes_to_the_phase_that_launched_it(tmp_path):
    def build(trace, at):
        trace.annotation(FETCH, at, at + 100)
        trace.operator("aten::mm", at + 110, at + 200)
        trace.kernel(at + 150, at + 150, at + 3000)
        trace.node(at + 300, at + 400)
        trace.node(at + 450, at + 600)
        trace.kernel(at + 350, at + 3000, at + 9000, tid=AUTOGRAD)
        trace.annotation("Optimizer.step#SGD.step", at + 700, at + 800)
        trace.kernel(at + 750, at + 9000, at + 10_000)

    report = report_on(tmp_path, steps(build))
    (summary,) = report.traces
    assert {n: us(x, "total_s", "device_s") for n, x in summary.phases.items() if x.total_s} == {
        "data": [400, 0],
        "forward": [800, 4 * 2850],
        "backward": [1200, 4 * 6000],
        "optimizer": [400, 4000],
        "other": [4 * 9300, 0],
    }
    assert [us(each, "device_s") for each in summary.step_phases] == [[9850]] * 4
    assert report.findings == []


def test_waiting_for_data_costs_only_while_the_device_is_idle(tmp_path):
    def starved(trace, at):
        trace.annotation(FETCH, at, at + 6000)
        trace.kernel(at + 6001, at + 6001, at + 10_000)

    def hidden(trace, at):
        trace.annotation(FETCH, at + 100, at + 9000)
        trace.kernel(at + 10, at + 10, at + 10_010)

    assert savings(report_on(tmp_path, steps(starved))) == {"input": pytest.approx(0.6)}
    assert savings(report_on(tmp_path, steps(hidden))) == {}


def test_tiny_kernels_are_launch_bound(tmp_path):
    def build(trace, at):
        for start in range(at + 80, at + 10_000, 100):
            trace.kernel(start, start, start + 20)

    report = report_on(tmp_path, steps(build))
    assert savings(report) == {"device_idle": pytest.approx(0.8)}
    assert "can't launch kernels fast enough" in report.findings[0].evidence


def test_a_sync_costs_the_idle_time_after_it_and_not_its_wait(tmp_path):
    def build(host_us):
        def step(trace, at):
            end = at + 10_000 - host_us
            trace.kernel(at + 1, at + 1, end)
            trace.add("python_function", "train.py(7): log", at + 90, end + 2)
            trace.operator("aten::item", at + 100, end + 1)
            trace.operator("aten::_local_scalar_dense", at + 101, end)
            trace.call("cudaStreamSynchronize", at + 102, end)

        return steps(step)

    report = report_on(tmp_path, build(3000))
    assert savings(report) == {"device_sync": pytest.approx(0.3, abs=0.001)}
    assert "aten::item" in report.findings[0].evidence
    assert report.findings[0].where.function == "log"
    assert savings(report_on(tmp_path, build(50))) == {}
    # Not waiting would put the host only 2 ms ahead, and it is late by 8.
    assert savings(report_on(tmp_path, build(8000))) == pytest.approx(
        {"device_idle": 0.61, "device_sync": 0.19}, abs=0.001
    )


@pytest.mark.parametrize(
    ("copy_start", "expected"), [(0, {"transfer": 0.4}), (5000, {"device_idle": 0.4})]
)
def test_a_copy_costs_only_with_no_kernel_beside_it(tmp_path, copy_start, expected):
    def build(trace, at):
        name = "Memcpy HtoD (Pageable -> Device)"
        trace.copy(name, (at, at), at + copy_start, at + copy_start + 4000, 20_000_000)
        trace.kernel(at + 4000, at + 4000, at + 10_000)

    report = report_on(tmp_path, steps(build))
    assert savings(report) == pytest.approx(expected)
    assert ("pin_memory" in report.findings[0].advice) == ("transfer" in expected)


def test_an_optimizer_that_launches_a_kernel_for_each_tensor(tmp_path):
    def build(trace, at):
        trace.kernel(at + 1, at + 1, at + 2000)
        trace.node(at + 100, at + 200)
        trace.kernel(at + 150, at + 2000, at + 5000, tid=AUTOGRAD)
        trace.annotation("Optimizer.step#Adam.step", at + 5000, at + 10_000)
        for start in range(at + 5040, at + 10_000, 50):
            trace.kernel(start, start, start + 10)

    report = report_on(tmp_path, steps(build))
    assert savings(report) == {"optimizer": pytest.approx(0.5 - 0.15 * 0.5, abs=0.01)}
    assert (
        "100 kernels" in report.findings[0].evidence and "fused=True" in report.findings[0].advice
    )


@pytest.mark.parametrize("recorded_from", [10_000, 30_000, 40_000])
def test_launches_with_no_kernels_are_not_an_idle_device(tmp_path, recorded_from):
    def build(trace, at):
        for start in range(at + 1, at + 10_000, 1000):
            if at >= recorded_from:
                trace.kernel(start, start, start + 990)
            else:
                trace.call("cudaLaunchKernel", start - 1, start)

    report = report_on(tmp_path, steps(build))
    assert report.findings == [] and "not covered" in " ".join(report.notes)


def test_the_peak_of_memory_names_what_holds_it(tmp_path):
    trace = Builder()
    trace.operator("aten::conv2d", 0, 20)
    trace.operator("aten::empty", 1, 5)
    trace.operator("aten::relu", 30, 40)
    trace.memory(2, 300, 1300, address=1)
    trace.memory(3, 500, 1800, address=2)
    trace.memory(10, -500, 1300, address=2)
    trace.memory(31, 600, 1900, address=2)
    trace.memory(50, -300, 1600, address=1)
    (summary,) = report_on(tmp_path, trace).traces
    (memory,) = summary.memory
    assert (memory.device, memory.peak_bytes, memory.earlier_bytes) == (0, 1900, 1000)
    assert [(x.name, x.size_bytes) for x in memory.operators] == [
        ("aten::relu", 600),
        ("aten::conv2d", 300),
    ]
    convolution = summary.operators[0]
    assert (convolution.device_memory_bytes, convolution.self_device_memory_bytes) == (300, -500)
    assert convolution.memory_bytes is None


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("volta_sgemm_128x32_nt", "volta_sgemm_128x32_nt"),
        (ALL_REDUCE, "ncclDevKernel_AllReduce_Sum_f32_RING_LL"),
        ("void a::(anonymous namespace)::softmax<float, b<(c)1> >(float*)", "softmax"),
        (
            "void at::vectorized_elementwise_kernel<4, at::CUDAFunctor_add<float> >(int)",
            "elementwise[add]",
        ),
        (
            "void cutlass::Kernel<cutlass_80_gemm_nn>(cutlass_80_gemm_nn::Params)",
            "cutlass_80_gemm_nn",
        ),
        ("_ZN2ck5entryILi1ENS_7RmsnormIfEEEEvv", "entry[Rmsnorm]"),
        ("(((", "((("),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_a_step_that_ends_between_forward_and_backward_as_lightnings_do(tmp_path):
    def build(trace, at):
        trace.node(at + 100, at + 4000)
        trace.annotation(FETCH, at + 5000, at + 6000)
        trace.operator("aten::mm", at + 6500, at + 9900, **{"Sequence number": at})

    phases = report_on(tmp_path, steps(build)).traces[0].phases
    assert us(phases["forward"], "total_s") == [4 * 4100]


def test_the_operator_that_fills_a_pause_is_named(tmp_path):
    def build(trace, at):
        trace.operator("aten::sort", at + 10, at + 7000)
        trace.kernel(at + 7001, at + 7001, at + 10_000)

    assert "aten::sort" in report_on(tmp_path, steps(build)).findings[0].advice
