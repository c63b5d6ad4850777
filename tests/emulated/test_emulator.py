"""The emulator itself: its truth, its NVML, and the scripts that it must be able to run.

A product of two 4,096-square matrices takes PRODUCT_S on it, which gives the expected figures.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from harness import Workspace

EMULATOR = Path(__file__).parents[2] / "emulator"
sys.path.append(str(EMULATOR))
from truth import read_truth  # noqa: E402

if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "emulated_gpu_seconds"):
    pytest.skip("`make test-emulated` runs these", allow_module_level=True)

pynvml = pytest.importorskip("pynvml")

PRODUCT_S = 2 * 4096**3 / (0.75 * 19.5e12)
PERIOD_S = 1 / 6

PRELUDE = """
import contextlib, json, os, time, torch, torch.distributed as dist
rank = int(os.environ.get("RANK", 0))
torch.cuda.set_device(rank)
x = torch.empty(4096, 4096, device="cuda")
x @ x
results = {}

@contextlib.contextmanager
def span(name):
    torch.cuda.synchronize()
    start = time.monotonic_ns()
    yield
    results[name] = start, time.monotonic_ns()

def save():
    with open(f"results-{rank}.json", "w") as file:
        json.dump(results, file)
"""

ALONE = """
with span("waited"):
    for _ in range(30): x @ x
    torch.cuda.synchronize()
with span("slept"):
    for _ in range(30): x @ x
    time.sleep(0.6)
side = torch.cuda.Stream()
with span("two streams"):
    for _ in range(30): x @ x
    with torch.cuda.stream(side):
        for _ in range(30): x @ x
    torch.cuda.synchronize()
table = torch.empty(400_000_000)
with span("copied"):
    table.cuda()
with span("full queue"):
    for _ in range(1024 + 40): x @ x
save()
os.kill(os.getpid(), 9)
"""

TWO_RANKS = """
dist.init_process_group("nccl")
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).cuda()
model = torch.nn.parallel.DistributedDataParallel(model)
with model.join():
    for _ in range(3 + rank):
        model(torch.randn(2, 3, 8, 8).cuda()).sum().backward()
total, sent, gathered = torch.tensor([rank + 1]).cuda(), [{"rank": rank}, rank], [None, None]
dist.all_reduce(total)
dist.broadcast_object_list(sent, src=1)
dist.all_gather_object(gathered, "x" * (rank + 1))
results["values"] = total.item(), sent, gathered
with span("met"):
    time.sleep(rank)
    dist.all_reduce(total)
    torch.cuda.synchronize()
save()
dist.destroy_process_group()
"""


class Outcome:
    def __init__(self, folder, rank):
        self.results = json.loads((folder / f"results-{rank}.json").read_text())
        self.truth = read_truth(folder)[rank]

    def seconds(self, span, kind):
        start, end = self.results[span]
        return getattr(self.truth.shares(start, end), kind) * (end - start) / 1e9


def run_script(folder, source, *launcher, exit_code=0):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with Workspace(folder) as workspace:
        script = workspace.write(PRELUDE, source)
        done = workspace.python(*launcher, script, EMULATED_TRUTH=str(folder), **loopback)
    assert done.returncode == exit_code, done.stderr


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """It ends by SIGKILL, which the truth must outlive."""
    folder = tmp_path_factory.mktemp("alone")
    run_script(folder, ALONE, exit_code=-signal.SIGKILL)
    return Outcome(folder, 0)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    run_script(folder, TWO_RANKS, *torchrun.split())
    return Outcome(folder, 0), Outcome(folder, 1)


def test_the_truth_has_kernels_and_the_hosts_wait_for_them(alone):
    assert alone.seconds("waited", "busy") == pytest.approx(30 * PRODUCT_S, rel=0.01)
    assert alone.seconds("waited", "waiting") == pytest.approx(30 * PRODUCT_S, rel=0.3)


def test_a_sleeping_host_is_not_waiting(alone):
    assert alone.seconds("slept", "busy") == pytest.approx(30 * PRODUCT_S, rel=0.01)
    assert alone.seconds("slept", "waiting") == 0


def test_streams_that_overlap_count_once(alone):
    assert 29.9 * PRODUCT_S < alone.seconds("two streams", "busy") < 45 * PRODUCT_S


def test_a_copy_is_not_busy_time(alone):
    assert alone.seconds("copied", "copy") == pytest.approx(1.6e9 / 8e9, rel=0.01)
    assert alone.seconds("copied", "waiting") > 0.15
    assert alone.seconds("copied", "busy") == 0


def test_a_full_queue_is_a_wait_and_queued_work_is_not_yet_done(alone):
    assert alone.seconds("full queue", "waiting") > 10 * PRODUCT_S
    assert alone.seconds("full queue", "busy") == pytest.approx(40 * PRODUCT_S, rel=0.3)


def test_a_collective_is_busy_while_it_waits_for_a_late_rank(ranks):
    early, late = ranks
    assert early.seconds("met", "busy") == early.seconds("met", "collective")
    assert early.seconds("met", "collective") == pytest.approx(1, rel=0.2)
    assert late.seconds("met", "busy") < 0.01


def test_small_values_cross_between_ranks(ranks):
    for rank in ranks:
        assert rank.results["values"] == [3, [{"rank": 1}, 1], ["x", "xx"]]


def test_results_are_zeros_whatever_their_memory_held_before():
    x = torch.randn(100, device="cuda")
    earlier = [torch.full((64,), 2**40 + 2**30).cuda() for _ in range(20)]
    assert earlier[0][5].item() == 2**40 + 2**30
    del earlier
    assert (len(x[x > 0]), len(x.nonzero()), bool(x.sum() > 1)) == (0, 0, False)


def test_a_graph_capture_fails_rather_than_seem_to_work():
    assert ctypes.CDLL(None).cudaStreamBeginCapture(None, 0) != 0


def test_torchs_profiler_runs_without_cupti():
    x = torch.empty(8, 8, device="cuda")
    with torch.profiler.profile() as profiler:
        x @ x
    assert "aten::mm" in [event.key for event in profiler.key_averages()]


@pytest.fixture
def card():
    pynvml.nvmlInit()
    torch.empty(1, device="cuda")
    torch.cuda.synchronize()
    yield pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    torch.cuda.synchronize()
    pynvml.nvmlShutdown()


def queue_products(seconds):
    x = torch.empty(4096, 4096, device="cuda")
    for _ in range(round(seconds / PRODUCT_S)):
        x @ x


def utilisation(card):
    return pynvml.nvmlDeviceGetUtilizationRates(card).gpu


def test_utilisation_follows_what_runs_and_not_what_is_queued(card):
    queue_products(1.5)
    for _ in range(2):
        time.sleep(2.5 * PERIOD_S)
        assert utilisation(card) == 100
    torch.cuda.synchronize()
    time.sleep(2 * PERIOD_S)
    assert utilisation(card) == 0


def test_utilisation_is_of_kernels_and_not_of_copies(card):
    host = torch.empty(round(PRODUCT_S * 24e9), dtype=torch.uint8, pin_memory=True)
    for _ in range(60):
        queue_products(PRODUCT_S)
        host.cuda(non_blocking=True)
    time.sleep(2.5 * PERIOD_S)
    assert utilisation(card) == pytest.approx(50, abs=4)


def test_another_process_is_listed_and_counted(card, monkeypatch):
    time.sleep(2 * PERIOD_S)
    assert [x.pid for x in pynvml.nvmlDeviceGetComputeRunningProcesses(card)] == [os.getpid()]
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetProcessUtilization(card, 0)
    monkeypatch.setenv("EMULATED_OTHER_PROCESS", "0.6")
    own, other = (x.pid for x in pynvml.nvmlDeviceGetComputeRunningProcesses(card))
    assert (own, utilisation(card)) == (os.getpid(), 60)
    queue_products(1)
    time.sleep(2.5 * PERIOD_S)
    samples = pynvml.nvmlDeviceGetProcessUtilization(card, 0)
    assert {x.pid: x.smUtil for x in samples} == {own: 100, other: 60}
    assert samples[0].timeStamp / 1e6 == pytest.approx(time.time(), abs=0.5)
    assert utilisation(card) == 100


def test_an_unknown_uuid_has_no_handle(card):
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetHandleByUUID("GPU-00000000-0000-0000-0000-0000000000ff")


def test_nvml_can_be_absent(monkeypatch):
    monkeypatch.setenv("EMULATED_NVML", "0")
    with pytest.raises(pynvml.NVMLError_LibraryNotFound):
        pynvml.nvmlInit()


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -PIPE $$"], -13),
        (["no-such-command"], 127),
    ],
)
def test_the_commands_ending_is_passed_on(command, status):
    done = subprocess.run([sys.executable, EMULATOR / "emulate.py", *command], capture_output=True)
    assert done.returncode == status
