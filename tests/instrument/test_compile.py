"""Under torch.compile, stepwatch changes neither graphs nor weights."""

import json
import threading

import torch
from harness import AFTER_IMPORTS, BEFORE_IMPORTS, phases_ms

from stepwatch.record.native.core import core
from stepwatch.record.native.events import IN_BACKWARD, Event

SHAPES = """
import contextlib, hashlib, io, json, sys, warnings, torch
from torch.utils.data import DataLoader

IS_OLD = torch.__version__ < "2.13"  # which can't test a span's truth
CAN_SET_MODES = torch.__version__ >= "2.5"
if sys.argv[1] == "bare":
    span, iterate = (lambda *a, **k: contextlib.nullcontext()), (lambda x: x)
    timer = None
    decorate = lambda name: lambda function: function
else:
    from stepwatch import iterate, span
    decorate, timer = span, span("made outside")

class Plain(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(parameter.grad, alpha=-0.01)

@decorate("decorated")
def decorated(x):
    return x.sin()

class Net(torch.nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.first, self.second, self.breaks = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1), breaks
        self.drop = torch.nn.Dropout(0.1)
    def forward(self, x):
        if CAN_SET_MODES:
            self.drop.train()
        with span("first"):
            x = self.drop(self.first(x))
            if self.breaks:
                torch._dynamo.graph_break()
            x = x.cos()
        has_timer = timer is not None if IS_OLD else timer
        with timer if has_timer else contextlib.nullcontext(), span("second", sync=True):
            for scale in iterate([1, 2]):
                x = x * scale
            return self.second(decorated(x)).square().mean()

def run(shape):
    torch.manual_seed(0)
    graphs = []
    def backend(graph, inputs):
        graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph
    def compiled(function, **options):
        return torch.compile(function, backend=backend, **options)
    model = Net(breaks=shape == "break in a span")
    optimizer = (Plain if "custom" in shape else torch.optim.Adam)(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=shape == "whole step with scaler")
    forward, update = model, optimizer.step
    if shape in ("fullgraph", "break in a span"):
        forward = compiled(model, fullgraph=shape == "fullgraph")
    elif shape == "decorated at the top":
        forward = compiled(decorate("top")(lambda x: model(x)), fullgraph=True)
    elif "optimizer" in shape:
        update = compiled(lambda: optimizer.step(), fullgraph="custom" in shape)
    def step(x):
        optimizer.zero_grad()
        if scaler.is_enabled():
            scaler.scale(forward(x)).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            torch.autograd.backward(forward(x))
            update()
    step = compiled(step) if "whole step" in shape else step
    def epoch(loader):
        for x in loader:
            step(x)
    if shape == "fetch and save":
        def fetch_and_save(batches):
            x = next(batches).sin()
            torch.save(x, io.BytesIO())
            return x.cos()
        def epoch(loader):
            batches = iter(loader)
            for _ in range(len(loader)):
                step(compiled(fetch_and_save)(batches))
    (compiled(epoch) if shape == "whole epoch" else epoch)(DataLoader(torch.randn(10, 4), 2))
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    return {"graphs": graphs, "weights": hashlib.sha256(weights).hexdigest()}

results = {}
for shape in sys.argv[2:]:
    torch.compiler.reset()  # so that each meets the hooks as they are before any compile
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if sys.argv[1] == "recorded":
            import stepwatch
            with stepwatch.profile(shape, quiet=True) as profiler:
                results[shape] = run(shape)
            steps = profiler.report().steps
            results[shape]["counts"] = [steps.count, steps.updates]
        else:
            results[shape] = run(shape)
    results[shape]["warnings"] = [str(w.message) for w in caught if w.category is UserWarning]
print(json.dumps(results))
gc.freeze()
"""
NAMES = [
    "fullgraph",
    "break in a span",
    "decorated at the top",
    "optimizer",
    "custom optimizer",
    "whole step",
    "whole step with scaler",
    "whole epoch",
    "fetch and save",
]


def test_graphs_weights_and_warnings_are_those_of_a_script_without_stepwatch(workspace):
    def results(mode, **variables):
        done = workspace.python(workspace.write(BEFORE_IMPORTS, SHAPES), mode, *NAMES, **variables)
        assert done.returncode == 0, done.stderr
        assert "stepwatch: warning" not in done.stderr
        return json.loads(done.stdout)

    bare = results("bare")
    assert all(shape["graphs"] for shape in bare.values())
    assert len(bare["fullgraph"]["graphs"]) == 1
    assert results("spans only") == bare
    for kind in ("c", "python"):
        workspace.folder /= kind
        recorded = results("recorded", STEPWATCH_CORE=kind)
        counts = {name: shape.pop("counts") for name, shape in recorded.items()}
        assert recorded == bare
        assert counts == {name: [5, 0 if "custom" in name else 5] for name in NAMES}


TWO_BLOCKS = """
import stepwatch, torch
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.Adam([weight])
update, graphs = torch.compile(lambda: optimizer.step(), backend="eager"), []
for block in range(2):
    with stepwatch.profile(f"block-{block}", quiet=True) as profiler:
        for x in torch.utils.data.DataLoader(torch.ones(5, 4)):
            (weight * x).sum().backward()
            update()
    graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert profiler.report().steps.updates == 5
print(*graphs)
"""


def test_a_later_block_compiles_nothing_again(workspace):
    done = workspace.python(workspace.write(TWO_BLOCKS))
    first, second = done.stdout.split()
    assert first == second != "0", done.stderr


TRAINING = """
import hashlib, random, numpy, torch
random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return torch.randn(8) + random.random()
model = torch.nn.Sequential(
    torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
)
forward = torch.compile(model, backend="aot_eager", fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
for x in torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=1):
    optimizer.zero_grad()
    forward(x + random.random() + numpy.random.rand()).square().mean().backward()
    optimizer.step()
    schedule.step()
state = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
print(hashlib.sha256(state).hexdigest(), torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


def test_final_weights_are_bit_identical_under_stepwatch_run(workspace):
    script = workspace.write(BEFORE_IMPORTS, TRAINING, AFTER_IMPORTS)
    assert workspace.run(script).stdout == workspace.python(script).stdout != ""
    report = workspace.report()
    assert (report.steps.count, report.steps.updates) == (16, 16)
    assert report.phases["compile"].total_s > 0


def test_what_autograds_thread_compiles_is_compile_time(clock, recorded):
    """A device's backward pass runs on a thread of its own, for which this one stands in."""

    def compile_backward():
        core.mark(Event.COMPILE, IN_BACKWARD)
        clock.tick(500)
        core.mark(Event.COMPILE_END, IN_BACKWARD)

    def on_another_thread(gradient):
        (thread := threading.Thread(target=compile_backward)).start()
        thread.join()
        clock.tick(10)

    with recorded() as profiler:
        for x in torch.utils.data.DataLoader(torch.ones(3, 1)):
            x.requires_grad_().register_hook(on_another_thread)
            x.sum().backward()
    assert phases_ms(profiler.report()) == {"compile": 1500, "backward": 30}
