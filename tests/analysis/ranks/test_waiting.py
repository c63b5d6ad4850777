"""Waiting, told from work, between real ranks."""

import sys

import pytest
import torch
import torch.distributed as dist
from harness import notes_of
from loop_parts import Parts
from rank_parts import LEAVE, LOOPBACK, RANK, kinds, torchrun
from simulated_device import SimulatedDevice

from stepwatch.analysis.ranks.summary import summarise_rank
from stepwatch.analysis.run.discovery import find_ranks
from stepwatch.instrument.versions import version_of
from stepwatch.store.reader import read_run

HAS_FSDP2 = version_of("torch") >= (2, 6)
with_fsdp2 = pytest.mark.skipif(not HAS_FSDP2, reason="torch has no public fully_shard before 2.6")

MODELS = {
    "ddp": "model = DDP(net)",
    "fsdp2": "from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net)",
}


@pytest.mark.parametrize(
    ("model", "place", "rank", "words"),
    [
        ("ddp", "data", 0, "in data"),  # the other waits in the broadcast of buffers
        ("ddp", "backward", 1, "in backward"),
        pytest.param("fsdp2", "between", 1, "between steps", marks=with_fsdp2),
    ],
)
def test_the_rank_phase_and_function_are_named(workspace, model, place, rank, words):
    script = f"""
    def dawdle(place, step):
        if (place, rank) == ({place!r}, {rank}):
            time.sleep(0.05)
    train(model, 25, dawdle)
    """
    workspace.run(*torchrun(), workspace.write(RANK, MODELS[model], script, LEAVE), **LOOPBACK)
    report = workspace.report()
    finding = report.findings[0]
    assert (finding.kind, finding.rank, finding.where.function) == ("straggler", rank, "dawdle")
    assert f"The extra time is {words}" in finding.evidence and finding.saving_share > 0.4
    assert report.rank_spread.sync_s.max > 0.04 and (report.steps.count, report.steps.updates) == (
        25,
        25,
    )


@pytest.mark.parametrize("function", ["on_one", "on_all"])
def test_a_little_lateness_in_a_short_run_takes_a_function_of_its_own(
    workspace, monkeypatch, function
):
    # Whether this machine's cores happen to be even must not decide it.
    monkeypatch.setattr("stepwatch.analysis.ranks.drift._is_measured", lambda *_: False)
    script = f"""
    def on_all(seconds):
        time.sleep(seconds)
    def on_one(seconds):
        time.sleep(seconds)
    def dawdle(place, step):
        if place == "backward":
            on_all(0.12), {function}(0.035 * rank)
    train(model, 20, dawdle)
    """
    workspace.run(*torchrun(), workspace.write(RANK, MODELS["ddp"], script, LEAVE), **LOOPBACK)
    report = workspace.report()
    named = [(x.rank, x.where.function) for x in report.findings if x.kind == "straggler"]
    assert named == [(1, "on_one")] * (function == "on_one")
    assert ("The model ran slower on rank 1" in notes_of(report)) == (function == "on_all")


def test_real_ranks_record_what_their_cores_are_judged_by(workspace):
    script = "train(DDP(net), 40, lambda place, step: time.sleep(0.025))"
    workspace.run(*torchrun(), workspace.write(RANK, script, LEAVE), **LOOPBACK)
    for rank in find_ranks(read_run(workspace.out).processes).ranks:
        summary = summarise_rank(rank, rank, [None])
        assert len(summary.reference_s) >= 3 and summary.reference_s.min() > 0
        assert sys.platform != "linux" or 0 <= summary.queued_share < 1


def test_a_collective_of_the_scripts_own_is_named(workspace):
    script = """
    def average_metrics(place, step):
        if place == "between":
            all_reduce(totals)
    totals = torch.zeros(20_000_000)
    train(net, 20, average_metrics)
    """
    workspace.run(*torchrun(), workspace.write(RANK, script, LEAVE), **LOOPBACK)
    finding = workspace.report().findings[0]
    assert (finding.kind, finding.where.function) == ("communication", "average_metrics")
    assert "mostly in all-reduce" in finding.evidence


def test_weights_and_collectives_are_the_same_with_and_without(workspace):
    script = f"""
    from torch.distributed import fsdp
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    model = DDP(net)
    model.register_comm_hook(None, allreduce_hook)
    sharded = fsdp.fully_shard(nn.Linear(4, 1)) if {HAS_FSDP2} else nn.Linear(4, 1)
    with torch.profiler.profile() as theirs:
        train(model, 3)
        with model.no_sync():
            train(model, 2)
        train(sharded, 3)
        dist.all_gather_object([None, None], rank)
    issued = [x.name for x in theirs.events() if x.name.startswith("c10d::")]
    whole = sharded.weight.full_tensor() if {HAS_FSDP2} else sharded.weight
    weights = [x.tolist() for x in (*net.state_dict().values(), whole)]
    total = dist.group.WORLD._get_sequence_number_for_group()
    with open(f"{{sys.argv[1]}}-{{rank}}", "w") as file:
        file.write(repr((issued, total, weights)))
    """
    script = workspace.write(RANK, script, LEAVE)
    workspace.run(*torchrun(), script, "with", **LOOPBACK)
    assert workspace.python(*torchrun()[2:], script, "without", **LOOPBACK).returncode == 0
    for rank in "01":
        watched, bare = (
            (workspace.folder / f"{x}-{rank}").read_text() for x in ("with", "without")
        )
        assert watched == bare and "allreduce" in bare and "broadcast" in bare
    assert workspace.report().phases["sync"].total_s > 0


@pytest.mark.parametrize("scheme", ["messages between single ranks", "DDP over a part"])
def test_where_ranks_differ_by_design_none_is_accused(workspace, scheme):
    script = """
    def hand_on(place, step):
        if place == "between":
            time.sleep(0.03 * rank)
            (dist.send if rank else dist.recv)(torch.zeros(1), 1 - rank)
    if sys.argv[1].startswith("DDP"):
        train(DDP(net, process_group=[dist.new_group([x]) for x in (0, 1)][rank]), 5)
    else:
        train(net, 25, hand_on)
    """
    workspace.run(*torchrun(), workspace.write(RANK, script, LEAVE), scheme, **LOOPBACK)
    report = workspace.report()
    assert f"Not yet covered: {scheme}" in notes_of(report)
    assert all(kind != "straggler" and rank is None for kind, rank in kinds(report))


@pytest.fixture
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def waiting_at_the_end(parts, wait):
    """As DDP does, from a gradient's hook."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    next(parts.model.parameters()).register_hook(lambda _: queue(wait))


def test_the_wait_at_the_end_of_backward_is_sync(clock, recorded, group_of_one):
    with recorded() as plain:
        for x in (parts := Parts(clock)).loader(5):
            parts.train_on(x)
    waiting_at_the_end(parts, lambda: clock.tick(20))
    with recorded() as profiler:
        for x in parts.loader(5):
            parts.train_on(x)
    phases = profiler.report().phases
    assert phases["sync"].total_s == pytest.approx(5 * 0.02)
    assert phases["backward"].total_s == plain.report().phases["backward"].total_s


def test_a_wait_that_is_queued_from_the_loss_itself_is_sync(clock, recorded, group_of_one):
    """As FSDP2's is, where the model returns its loss."""
    queue, seen = torch.autograd.Variable._execution_engine.queue_callback, []
    with recorded() as profiler:
        for x in torch.utils.data.DataLoader(torch.ones(5, 1)):
            loss = x.requires_grad_().sum()
            loss.register_hook(lambda _: queue(lambda: clock.tick(20)))
            loss.register_hook(lambda gradient: gradient * 2)
            loss.register_hook(lambda gradient: seen.append(gradient.item()))
            loss.backward()
    assert profiler.report().phases["sync"].total_s == pytest.approx(5 * 0.02)
    assert seen == [2] * 5 and len(loss._backward_hooks) == 3


@with_fsdp2
def test_fsdp2s_last_wait_is_sync_where_the_model_returns_its_loss(
    clock, monkeypatch, recorded, group_of_one
):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    class WithLoss(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sum()

    finalize, model = FSDPParamGroup.finalize_backward, fully_shard(WithLoss(1, 1))
    monkeypatch.setattr(
        FSDPParamGroup, "finalize_backward", lambda x: (clock.tick(20), finalize(x))
    )
    with recorded() as profiler:
        for x in torch.utils.data.DataLoader(torch.ones(5, 1)):
            model(x).backward()
    assert profiler.report().phases["sync"].total_s == pytest.approx(5 * 0.02)


def test_collectives_are_as_they_were_after_a_block(recorded, group_of_one):
    before = [dict(vars(each)) for each in (dist.ProcessGroup, dist.Work)]
    with recorded():
        dist.barrier()
    assert [dict(vars(each)) for each in (dist.ProcessGroup, dist.Work)] == before
    dist.broadcast(torch.ones(1), 0)


def test_on_a_simulated_device_the_wait_is_the_devices(clock, monkeypatch, recorded, group_of_one):
    device = SimulatedDevice(clock, monkeypatch)
    parts = Parts(clock, lambda name, _: device.launch(name, 30))
    waiting_at_the_end(parts, lambda: device.launch("sync", 40))
    with recorded() as profiler:
        for x in parts.loader(20):
            parts.train_on(x)
            device.wait()
    phases = profiler.report().phases
    assert (
        phases["sync"].device_s == pytest.approx(20 * 0.04, rel=0.05)
        and phases["sync"].share < 0.01
    )
    assert phases["backward"].device_s == pytest.approx(20 * 0.03, rel=0.05)


@pytest.mark.parametrize("scheme", ["FSDP1", "tensor parallelism"])
def test_schemes_are_noticed_when_they_are_used(recorded, group_of_one, monkeypatch, scheme):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor.parallel import ColwiseParallel

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with recorded() as profiler:
        if scheme == "FSDP1":
            with pytest.warns(UserWarning):
                FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
        else:
            ColwiseParallel()
        for x in torch.utils.data.DataLoader(torch.ones(3, 1)):
            x.requires_grad_().sum().backward()
    assert f"Not yet covered: {scheme}." in notes_of(profiler.report())


@pytest.mark.skipif(HAS_FSDP2, reason="FSDP2 is covered from torch 2.6")
def test_the_prototype_of_fsdp2_is_not_covered(recorded, group_of_one, monkeypatch):
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with recorded() as profiler:
        fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
        for x in torch.utils.data.DataLoader(torch.ones(3, 1)):
            x.requires_grad_().sum().backward()
    assert "Not yet covered: FSDP2 before torch 2.6." in notes_of(profiler.report())
