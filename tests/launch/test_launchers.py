"""Every way to start ranks makes one run."""

import sys
from pathlib import Path

import fsspec
import pytest
from harness import STEPWATCH, TINY_MODEL, notes_of, wait_until
from rank_parts import LEAVE, LOOPBACK, RANK, TORCHRUN, free_port, torchrun

import stepwatch

SHORT = "train(DDP(net), 6)"


def test_two_agents_as_two_nodes_make_one_run(workspace):
    script, port = workspace.write(RANK, SHORT, LEAVE), free_port()
    options = ("--nnodes", "2", "--nproc-per-node", "1", "--master-port", port, "--node-rank")
    nodes = [workspace.start_run(*TORCHRUN, *options, x, script, **LOOPBACK) for x in "01"]
    for done in map(workspace.finish, nodes):
        assert done.returncode == 0 and "2 ranks" in done.stderr, done.stderr
    report = workspace.report()
    assert (report.status, report.ranks, report.steps.count) == ("complete", 2, 6)
    assert (
        "already holds a run" in workspace.run(*TORCHRUN, *options, "0", script, exit_code=2).stderr
    )


def test_an_elastic_restart_keeps_both_attempts(workspace):
    script = """
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    with stepwatch.profile("own", quiet=True):
        train(DDP(net), 6)
        dist.barrier()
        if attempt == "0":
            raise KeyError
    """
    # A store of its own for each attempt, or a rank may dial its peer's old port.
    setup = RANK.replace(
        '"gloo"', '"gloo", store=store, rank=int(os.environ["RANK"]), world_size=2'
    )
    store = """
    import os, stepwatch, torch
    store = torch.distributed.FileStore("store" + os.environ["TORCHELASTIC_RESTART_COUNT"], 2)
    """
    script = workspace.write(store, setup, script, LEAVE)
    workspace.run(*torchrun(2, "--max-restarts", "1"), script, **LOOPBACK)
    for report in (workspace.report(), stepwatch.load(workspace.folder / "own").report()):
        assert (report.status, report.ranks, report.attempts, report.steps.count) == (
            "complete",
            2,
            2,
            12,
        )
        assert "2 attempts are added up" in notes_of(report) and report.findings == []


def test_spawned_ranks_that_leave_their_group_at_once(workspace):
    script = f"""
    def main(rank):
        dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
        for x in batches(3):
            train_on(x)
        dist.destroy_process_group()
        os._exit(0)
    import torch.distributed as dist
    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
    """
    workspace.run(workspace.write(TINY_MODEL, script), **LOOPBACK)
    assert len(list(workspace.out.glob("rank-1-*"))) == 1 and workspace.report().ranks == 2


def test_accelerate_launch(workspace):
    script = """
    from accelerate import Accelerator
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, batches(12))
    for x in loader:
        train_on(x)
    accelerator.end_training()
    os._exit(0)
    """
    launch = (str(Path(sys.executable).with_name("accelerate")), "launch", "--multi_gpu")
    options = (
        "--num_processes",
        "2",
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
    )
    workspace.run("--", *launch, *options, workspace.write(TINY_MODEL, script), **LOOPBACK)
    report = workspace.report()
    assert (report.ranks, report.steps.count) == (2, 6) and report.phases["sync"].total_s > 0


@pytest.mark.parametrize(
    ("rank", "size"),
    [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_tasks_that_each_run_the_command(workspace, rank, size):
    meet = "open('at-' + sys.argv[1], 'w')\nwhile not os.path.exists(sys.argv[2]): time.sleep(0.01)"
    script = workspace.write(TINY_MODEL, "for x in batches(4): train_on(x)", meet)
    tasks = [
        workspace.start_run(script, x, f"at-{y}", **{rank: x, size: "2"}) for x, y in ("01", "10")
    ]
    assert ["2 ranks" in workspace.finish(task).stderr for task in tasks] == [True, False]
    assert (workspace.report().status, workspace.report().ranks) == ("complete", 2)


def test_a_url_is_uploaded_to_while_the_run_goes_on(workspace):
    url = f"file://{workspace.folder}/bucket/run"
    loop = "while not os.path.exists('stop'):\n    train_on(torch.ones(4)); time.sleep(0.01)"
    process = workspace.start(*STEPWATCH, "run", "--out", url, workspace.write(TINY_MODEL, loop))
    wait_until(lambda: list(workspace.folder.glob("bucket/run/rank-*")))
    (workspace.folder / "stop").touch()
    done = workspace.finish(process)
    assert done.returncode == 0 and "file://" in done.stderr
    assert "complete" in workspace.stepwatch("report", url).stdout
    again = workspace.stepwatch("run", "--out", url, "train.py")
    assert again.returncode == 2 and f"{url} already holds a run" in again.stderr


def test_a_block_records_to_a_url_and_keeps_its_copy_if_that_fails(monkeypatch, capfd):
    with stepwatch.profile("memory://runs/a", quiet=True), stepwatch.span("a"):
        pass
    assert stepwatch.load("memory://runs/a").report().spans[0].name == "a"
    with stepwatch.profile("memory://runs/b", quiet=True) as profiler:
        monkeypatch.setattr(type(fsspec.filesystem("memory")), "put_file", lambda *_: 1 / 0)
    assert f"The run is kept in {profiler.out}" in capfd.readouterr().err
    assert profiler.report().status == "complete"


def test_an_object_store_is_never_asked_to_make_a_folder(monkeypatch):
    class Buckets(type(fsspec.filesystem("memory"))):
        """Its paths begin with a bucket, as those of s3fs do."""

        protocol, root_marker = "buckets", ""

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("buckets://").rstrip("/")

        def mkdir(self, path, *args, **kwargs):
            raise PermissionError("may not create buckets")

        makedirs = mkdir

        def put_file(self, local, remote):
            with open(local, "rb") as file:
                self.pipe_file(remote, file.read())

    fsspec.register_implementation("buckets", Buckets, clobber=True)
    with stepwatch.profile("buckets://team/runs/a", quiet=True), stepwatch.span("a"):
        pass
    assert stepwatch.load("buckets://team/runs/a").report().spans[0].name == "a"
