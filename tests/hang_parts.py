"""A DDP script with a planted hang, for gloo and for NCCL, and what must be said of each."""

import psutil
from harness import AFTER_IMPORTS, BEFORE_IMPORTS, wait_until

SCRIPT = f"""{BEFORE_IMPORTS}
import datetime, os, sys, time, torch, torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader; {AFTER_IMPORTS}
import stepwatch.record.lifecycle.watchdog
stepwatch.record.lifecycle.watchdog._LEAST_NS = 2_000_000_000
backend, fault, *options = sys.argv[1:]
rank, device = int(os.environ["RANK"]), "cpu"
if backend == "nccl":
    torch.backends.cudnn.enabled = False
    torch.cuda.set_device(device := rank)
timeout = datetime.timedelta(seconds=8 if "timeout" in options else 600)
dist.init_process_group(backend, timeout=timeout)
norm = nn.BatchNorm1d(4) if "buffers" in options else nn.Identity()
net = nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 1)).to(device)
unsynced = {{"init_sync": False}} if torch.__version__ >= "2.6" else {{}}
model = nn.parallel.DistributedDataParallel(net, **unsynced)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return 60 if (fault, rank) == ("uneven", 1) else 70
    def __getitem__(self, step):
        time.sleep(1000 if (fault, rank, step) == ("stuck", 1, 60) else 0.01)
        return torch.randn(4, 4)
class Slow:
    def __reduce__(self):
        time.sleep(1000)
def validate(model, pause_s):
    model.eval()
    with torch.no_grad():
        for x in DataLoader(torch.randn(8, 4), batch_size=4):
            model(x.to(device)).sum().item()
            time.sleep(pause_s)
def log_metric():
    own, *everyone = torch.zeros(3, 1, device=device)
    dist.all_gather(everyone, own)
def train():
    for step, x in enumerate(DataLoader(Batches(), batch_size=None)):
        if (fault, rank, step) == ("extra", 1, 60):
            log_metric()
        if (fault, rank, step) == ("checkpoint", 0, 60):
            torch.save(Slow(), "saved")
        loss = model(x.to(device)).square().mean()
        if (fault, rank, step) == ("skip", 1, 60):
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
if "join" in options:
    with model.join():
        train()
else:
    train()
if rank == 0 and fault == "validates":
    validate(model, 0)
if rank == 0 and "validation" in options:
    validate(model.module, 1000)
if "barrier" in options or backend == "gloo":  # where a rank that exits breaks the others
    dist.barrier()
dist.destroy_process_group()
"""

# The rank, the steps that all finished, the function, and words of the evidence and the advice.
EXPECTED = {
    "uneven": (1, 60, None, "Rank 1 left the loop after 60 steps while", "DistributedSampler"),
    "validates": (0, 70, "validate", "Rank 0 validated through the DDP wrapper", "model.module"),
    "stuck": (1, 60, "__getitem__", "Rank 1 is in Batches.__getitem__", "that line"),
    "skip": (1, None, None, "Rank 1 skipped the backward pass", "on all ranks or on none"),
    "extra": (1, None, "log_metric", "rank 1 called all-gather, in log_metric", "same collectives"),
}


def report_when(workspace, condition):
    def look():
        report = workspace.out.exists() and any(workspace.out.glob("rank-*")) and workspace.report()
        return report and condition(report) and report

    return wait_until(look, 120, pause_s=0.5)


def has_hang(report):
    return any(each.kind == "hang" for each in report.findings)


def kill_ranks(workspace, process):
    for child in psutil.Process(process.pid).children(recursive=True):
        child.kill()
    workspace.finish(process)


def check_hang(report, fault):
    rank, steps, function, evidence, advice = EXPECTED[fault]
    hang = report.findings[0]
    assert (hang.kind, hang.rank, hang.where and hang.where.function) == ("hang", rank, function)
    assert evidence in hang.evidence and advice in hang.advice and "timeout" not in hang.advice
    assert report.steps.count == (steps or int(report.steps.count))
