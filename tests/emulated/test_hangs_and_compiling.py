"""What only a device shows: ranks that run past a collective, and autograd's own thread."""

import ctypes
import sys

import pytest
from hang_parts import SCRIPT, check_hang, has_hang, kill_ranks, report_when
from harness import Workspace
from rank_parts import LOOPBACK, torchrun

if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "emulated_gpu_seconds"):
    pytest.skip("`make test-emulated` runs these", allow_module_level=True)


@pytest.fixture
def workspace(tmp_path):
    with Workspace(tmp_path) as made:
        yield made


def start(workspace, case):
    script = workspace.write(SCRIPT)
    return workspace.start_run(*torchrun(), script, "nccl", *case.split(), **LOOPBACK)


@pytest.mark.parametrize("case", ["uneven", "validates buffers", "stuck"])
def test_the_rank_is_named_while_the_job_hangs_and_afterwards(workspace, case):
    process, fault = start(workspace, case), case.split()[0]
    live = report_when(workspace, has_hang)
    kill_ranks(workspace, process)
    for report in (live, workspace.report()):
        check_hang(report, fault)
        assert "in train" not in report.findings[0].evidence


def test_a_long_checkpoint_on_one_rank_is_no_hang(workspace):
    process = start(workspace, "checkpoint")
    live = report_when(workspace, lambda report: len(report.stalled) == 2)
    kill_ranks(workspace, process)
    for report in (live, workspace.report()):
        assert not has_hang(report) and "may well take long" in report.verdict


def test_compiling_the_backward_graph_is_not_backward(workspace):
    script = """
    import threading, time, torch
    from torch._dynamo.backends.common import aot_autograd
    def slowly(graph, inputs):
        print(threading.current_thread() is threading.main_thread())
        time.sleep(1)
        return graph
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=slowly)
    model = torch.compile(torch.nn.Linear(4, 1).cuda(), backend=backend)
    for x in torch.utils.data.DataLoader(torch.ones(10, 4)):
        model(x.cuda()).sum().backward()
    """
    assert workspace.run(workspace.write(script)).stdout == "False\n"
    phases = workspace.report().phases
    assert phases["compile"].total_s > 1 > 2 * phases["backward"].total_s
