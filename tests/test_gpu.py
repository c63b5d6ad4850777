"""Device timing on a real CUDA device."""

import time

import pytest
import torch
from harness import TINY_MODEL

import stepwatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

STEPS = 40


class Training:
    def __init__(self):
        layers = [torch.nn.Linear(4096, 4096) for _ in range(8)]
        self.model = torch.nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        self.x = torch.randn(8192, 4096, device="cuda")
        self.step()
        torch.cuda.synchronize()

    def step(self):
        self.optimizer.zero_grad()
        loss = self.model(self.x).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss

    def run(self, data_s=0.0):
        def batches():
            for index in range(STEPS):
                time.sleep(data_s)
                yield index

        for _ in stepwatch.iterate(batches()):
            self.step().item()


def test_device_times_agree_with_kinetos_kernels(recorded):
    training = Training()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as kineto:
        training.run()
    kernels_s = sum(event.self_device_time_total for event in kineto.key_averages()) / 1e6
    with recorded() as profiler:
        training.run()
    phases = profiler.report().phases
    computing_s = sum(phases[name].device_s for name in ("forward", "backward", "optimizer"))
    assert computing_s == pytest.approx(kernels_s, rel=0.1)
    assert phases["backward"].device_s > phases["forward"].device_s > phases["other"].device_s
    assert phases["other"].share > 0.5, "the host waits in item()"


def test_a_slow_fetch_leaves_the_device_idle(recorded):
    training = Training()
    with recorded() as profiler:
        training.run(data_s=0.05)
    report = profiler.report()
    assert report.phases["data"].device_idle_s == pytest.approx(STEPS * 0.05, rel=0.1)
    assert report.resources.device_memory_bytes == torch.cuda.max_memory_allocated()


def test_nothing_synchronises(recorded):
    training = Training()
    with recorded():
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in stepwatch.iterate(range(5)):
                training.step()
            assert not torch.cuda.current_stream().query()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_whole_step_can_be_captured_as_a_graph(recorded):
    training, graph = Training(), torch.cuda.CUDAGraph()
    with recorded() as profiler:
        for _ in range(3):
            training.step()
        with torch.cuda.graph(graph):
            training.step()
        graph.replay()
        training.step().item()
    assert not any("switched off" in note for note in profiler.report().notes)


def test_a_cpu_script_gets_no_cuda_context(workspace):
    loop = "for x in batches(5): train_on(x)\nprint(torch._C._cuda_hasPrimaryContext(0))"
    script = workspace.write(TINY_MODEL, loop)
    assert workspace.run(script).stdout == workspace.python(script).stdout
