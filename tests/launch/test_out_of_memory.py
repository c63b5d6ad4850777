"""Real processes run out of memory, each under a small limit of its own."""

import pytest
from harness import STEPWATCH, TINY_MODEL
from memory_parts import CAP, MB, SHOWS_SAVED_TENSORS, in_a_cgroup, line_of, with_shared_memory
from rank_parts import LOOPBACK, RANK, torchrun

from stepwatch.store.reader import read_run

LEAK = """
kept = []
for step, x in enumerate(batches(400)):
    train_on(x)
    if step == 5:
        cap(400)
    kept.append(torch.ones(1_500_000))  # here
    time.sleep(0.02)
"""
UNCAPPED = "def cap(megabytes): pass"
SAMPLES = """
class Samples(torch.utils.data.Dataset):
    seen = []
    def __len__(self):
        return 400
    def __getitem__(self, index):
        time.sleep(0.02)
        return self.make(index)
"""


def died(workspace, *sources, start=(), exit_code=1, others=()):
    """The report, and its finding."""
    script = workspace.write(TINY_MODEL, *sources)
    done = workspace.finish(workspace.start(*start, *STEPWATCH, "run", "--out", "out", script))
    assert done.returncode == exit_code, done.stderr
    report = workspace.report()
    assert [each.kind for each in report.findings] == ["out_of_memory", *others], done.stderr
    assert done.stderr.index("Failed ") < done.stderr.index("The run ran out of memory.")
    assert "steps left" not in done.stderr and "run out in" not in done.stderr
    return report, report.findings[0]


def here(workspace):
    return line_of(workspace.folder / "train.py", "# here")


def test_a_leak_under_a_limit_on_address_space(workspace):
    report, found = died(workspace, CAP, LEAK)
    assert (found.holder, found.where.line, found.since_step) == ("kept", here(workspace), 0)
    assert "It was a leak" in found.evidence and "address space" in found.evidence
    exhaustion = read_run(workspace.out).processes[0].failure.exhaustion
    assert exhaustion.limit.free_bytes < exhaustion.requested_bytes + 10 * MB  # as at the error
    assert report.failure.type == "RuntimeError" and 20 < report.failure.step < 80


def test_a_leak_of_small_objects_that_leaves_no_room_to_describe_it(workspace):
    loop = LEAK.replace("torch.ones(1_500_000)", "[str(x) * 9 for x in range(50_000)]")
    report, found = died(workspace, CAP, loop.replace("cap(400)", "cap(250)"))
    assert (report.failure.type, found.holder) == ("MemoryError", "kept")


def test_cycles_that_the_collector_is_too_late_for(workspace):
    loop = """
    class View:
        def __init__(self):
            self.image = torch.ones(10_000_000)
            self.shader = Shader(self)  # here
    class Shader:
        def __init__(self, view):
            self.view = view
    for step, x in enumerate(batches(400)):
        view = View()
        train_on(x)
        if step == 1:
            cap(500)
    """
    _, found = died(workspace, CAP, loop)
    assert (found.holder, found.where.line) == ("View.image", here(workspace))
    assert "View.shader -> Shader.view" in found.evidence and "gc.collect()" in found.advice


@pytest.mark.parametrize(
    ("allocation", "kind"),
    [("torch.ones(500_000_000)", "RuntimeError"), ("numpy.ones(250_000_000)", "MemoryError")],
)
def test_one_large_batch_beside_a_small_leak(workspace, allocation, kind):
    loop = f"""
    import numpy
    kept = []
    cap(900)
    for step, x in enumerate(batches(100)):
        kept.append(torch.ones(700_000))
        if step == 40:
            {allocation}  # here
        train_on(x)
        time.sleep(0.02)
    """
    report, found = died(workspace, CAP, loop, others=["memory_growth"])
    assert "one large batch: step 40" in found.evidence and "2.00 GB" in found.evidence
    assert (found.holder, found.where.line) == (None, here(workspace))
    assert report.failure.step == 40 and kind in report.failure.type


def test_memory_that_rose_once_is_not_put_down_to_the_last_batch(workspace):
    loop = """
    cap(500)
    for step, x in enumerate(batches(100)):
        if step == 30:
            table = torch.ones(80_000_000)
        torch.ones(10_000_000 * (1 + step // 20))
        train_on(x)
        time.sleep(0.02)
    """
    _, found = died(workspace, CAP, loop)
    assert "between steps had grown by 3" in found.evidence and found.holder is None


@pytest.mark.parametrize(
    ("loop", "evidence", "step"),
    [
        (
            "for x in batches(20):\n    train_on(x)\ntorch.ones(10**9)",
            "outside the model's passes",
            20,
        ),
        (
            "model.eval()\nfor step, x in enumerate(batches(200)):\n"
            "    model(x.repeat(10**8 if step == 150 else 1, 1))",
            "step 150 needed over 3.2",
            150,
        ),
        (
            "for x in batches(20):\n    train_on(x)\n"
            "try:\n    torch.ones(10**9)\n"
            "except RuntimeError as error:\n    raise ValueError(error)",
            "A request for 4.00 GB",
            20,
        ),
    ],
)
def test_an_allocation_that_is_no_training_batch(workspace, loop, evidence, step):
    report, found = died(workspace, CAP, "cap(500)", loop)
    assert evidence in found.evidence and report.failure.step == pytest.approx(step, abs=1)


def test_a_validation_that_keeps_its_graphs(workspace):
    loop = """
    for x in batches(20):
        train_on(x)
    cap(400)
    model.eval()
    losses = []
    for x in batches(400):
        losses.append(model(x).repeat(1, 1_000_000).exp().mean())  # here
    """
    report, found = died(workspace, CAP, loop)
    assert "It was validation" in found.evidence and report.failure.phase == "validation"
    assert (found.holder, found.where.line) == (
        "losses" if SHOWS_SAVED_TENSORS else None,
        here(workspace),
    )


@pytest.mark.parametrize(("megabytes", "step"), [(150, None), (650, 0)])
def test_a_model_that_never_fit(workspace, megabytes, step):
    loop = f"""
    cap({megabytes})
    model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(12)])
    optimizer = torch.optim.Adam(model.parameters())
    for x in batches(10):
        train_on(x.repeat(1, 512))
    """
    report, found = died(workspace, CAP, loop)
    assert "a model that never fit" in found.evidence and report.failure.step == step
    assert step is None or "201 MB of parameters, 201 MB of gradients and 403 MB" in found.evidence


def test_the_kernels_oom_killer_ends_a_leak(workspace):
    with in_a_cgroup(800) as start:
        report, found = died(workspace, UNCAPPED, LEAK, start=start, exit_code=-9)
    assert (report.status, report.failure.type) == ("killed", "SIGKILL")
    assert (found.holder, found.where.line) == ("kept", here(workspace))
    assert "OOM killer" in found.evidence and "cgroup's limit of 800 MB" in found.evidence


def test_the_kernels_oom_killer_ends_one_large_allocation(workspace):
    loop = """
    for step, x in enumerate(batches(200)):
        train_on(x)
        time.sleep(0.02)
        if step == 80:
            torch.ones(400_000_000)
    """
    with in_a_cgroup(800) as start:
        report, found = died(workspace, loop, start=start, exit_code=-9)
    assert "one large batch" in found.evidence and found.holder is None
    assert 0 < report.failure.step <= 80


def test_the_kernels_oom_killer_ends_the_set_up(workspace):
    with in_a_cgroup(700) as start:
        report, found = died(workspace, "torch.ones(400_000_000)", start=start, exit_code=-9)
    assert "before any step" in found.evidence and report.failure.step is None


def test_a_worker_that_is_killed_for_its_leak(workspace):
    loop = """
        def make(self, index):
            self.seen.append(torch.ones(2_000_000))  # here
            return torch.ones(2, 4)
    for x in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=1):
        train_on(x)
    """
    with in_a_cgroup(900) as start:
        report, found = died(workspace, SAMPLES, loop, start=start)
    assert (found.holder, found.where.line) == ("Samples.seen", here(workspace))
    assert "OOM killer ended a loader's worker" in found.evidence
    assert "DataLoader worker" in report.failure.message


def test_a_worker_that_is_killed_for_one_sample(workspace):
    loop = """
        def make(self, index):
            return torch.ones(200_000_000 if index == 50 else 2, 4)
    for x in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=1):
        train_on(x)
    """
    with in_a_cgroup(900) as start:
        _, found = died(workspace, SAMPLES, loop, start=start)
    assert "one large batch in a worker" in found.evidence


def test_a_full_dev_shm(workspace):
    loop = """
        def make(self, index):
            return torch.ones(500_000, 4)
    for x in torch.utils.data.DataLoader(Samples(), batch_size=6, num_workers=2):
        train_on(x[0, :2])
    """
    report, found = died(workspace, SAMPLES, loop, start=with_shared_memory(64))
    assert "/dev/shm" in found.evidence and "64.0 MB" in found.evidence
    assert "--shm-size" in found.advice and report.failure.phase == "data"


@pytest.mark.parametrize("megabytes", [64, 300])
def test_batches_that_are_kept_fill_dev_shm(workspace, megabytes):
    loop = """
        def make(self, index):
            return torch.ones(250_000, 4)
    kept = []
    for x in torch.utils.data.DataLoader(Samples(), batch_size=1, num_workers=1):
        train_on(x[0, :2] * x.mean())
        kept.append(x)  # here
    """
    _, found = died(workspace, SAMPLES, loop, start=with_shared_memory(megabytes))
    assert (found.holder, found.where.line) == ("kept", here(workspace))
    assert "/dev/shm" in found.evidence


def test_the_rank_that_the_kernel_killed_is_named(workspace):
    loop = """
    kept = []
    def at(place, step):
        if place == "between":
            kept.append(torch.ones(2_000_000 * rank + 1))
            time.sleep(0.02)
    train(DDP(net), 400, at)
    """
    command = *STEPWATCH, "run", "--out", "out", *torchrun(), workspace.write(RANK, loop)
    with in_a_cgroup(1500) as start:
        workspace.finish(workspace.start(*start, *command, **LOOPBACK))
    report = workspace.report()
    assert (report.failure.type, report.failure.rank) == ("SIGKILL", 1)
    assert [(x.kind, x.rank, x.holder) for x in report.findings] == [("out_of_memory", 1, "kept")]


@pytest.mark.parametrize("victim", ["os.getpid()", "psutil.Process().children()[0].pid"])
def test_a_kill_with_memory_to_spare_is_not_put_down_to_memory(workspace, victim):
    loop = f"""
    import psutil
    for step, x in enumerate(batches(400, num_workers=1)):
        train_on(x)
        time.sleep(0.02)
        if step == 60:
            os.kill({victim}, signal.SIGKILL)
    """
    # In a group of its own, since another test's kills may be counted in ours.
    with in_a_cgroup(4000) as start:
        command = *start, *STEPWATCH, "run", "--out", "out", workspace.write(TINY_MODEL, loop)
        workspace.finish(workspace.start(*command))
    report = workspace.report()
    assert report.failure and "out_of_memory" not in [each.kind for each in report.findings]


def test_a_script_that_catches_the_error_gets_its_memory_back(workspace):
    loop = """
    import weakref
    def attempt(megabytes):
        held = [torch.ones(5_000_000) for _ in range(4)]
        references.extend(map(weakref.ref, held))
        for x in batches(6):
            held.append(torch.ones(5_000_000))
            train_on(x)
        torch.ones(megabytes * 250_000)
    cap(900)
    gc.disable()
    import stepwatch
    for megabytes in (4000, 2000, 1000, 10):
        references = []
        try:
            with stepwatch.profile(f"try-{megabytes}", quiet=True):
                attempt(megabytes)
        except RuntimeError:
            pass
        print(sum(each() is not None for each in references))
    """
    assert workspace.run(workspace.write(TINY_MODEL, CAP, loop)).stdout.split() == ["0"] * 4
    report = workspace.report()
    assert (report.status, report.failure) == ("complete", None)
    assert report.resources.memory_bytes < 900 * MB
