"""Records a memory snapshot on a GPU, with the truth about it in a JSON file beside it.

The files in `emulated/` come from the emulated GPU, where torch's own allocator runs:

    export EMULATED_GPU_GB=1
    record="python emulator/emulate.py python tests/snapshots/record_snapshot.py"
    out=tests/snapshots/emulated
    $record $out/mlp_adam.pickle --mark update
    $record $out/python_stacks.pickle --stacks python --max-entries 200 --steps 5
    $record $out/fragmented.pickle --model fragments
"""

import argparse
import contextlib
import json
import pickle
import re
from pathlib import Path

import torch
from torch import nn

OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
}
MARK_BYTES = 400 << 20  # more than a step needs, so that the peak is where this is allocated


def make_model(name):
    if name == "mlp":
        return nn.Sequential(nn.Linear(512, 2100), nn.GELU(), nn.Linear(2100, 512))
    layer = nn.TransformerEncoderLayer(512, 8, 1100, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def block_bytes(tensors):
    """What the allocator counts for these tensors, which is their bytes rounded up."""
    addresses = {each.untyped_storage().data_ptr() for each in tensors if each.is_cuda}
    blocks = [x for each in torch.cuda.memory_snapshot() for x in each["blocks"]]
    return sum(x["size"] for x in blocks if x["address"] in addresses)


def mark():
    torch.empty(MARK_BYTES, dtype=torch.uint8, device="cuda")


def train(options):
    model = make_model(options.model).cuda()
    weights = list(model.parameters())
    optimizer = OPTIMIZERS[options.optimizer](weights)
    truth = {"parameters": block_bytes(weights)}
    for step in range(options.steps):
        is_marked = step == options.steps - 2
        batch = torch.ones(options.batch, 50, 512, device="cuda")
        optimizer.zero_grad()
        before = torch.cuda.memory_allocated()
        loss = nn.functional.mse_loss(model(batch), batch)
        if is_marked and options.mark == "forward":
            truth["activations"] = torch.cuda.memory_allocated() - before
            mark()
        loss.backward()
        del loss
        optimizer.step()
        if is_marked:
            state = [x for each in optimizer.state.values() for x in each.values()]
            truth["optimizer_state"] = block_bytes(x for x in state if x is not None)
            truth["gradients"] = block_bytes(each.grad for each in weights)
        if is_marked and options.mark == "update":
            mark()
    return truth, (model, optimizer)


def fragment():
    """Leaves half of each segment free, and asks for more than any of those halves."""
    kept = []
    with contextlib.suppress(torch.OutOfMemoryError):
        for _ in range(8):
            kept.append(torch.empty(100 << 20, dtype=torch.uint8, device="cuda"))
        kept.clear()
        for _ in range(8):
            kept.append(torch.empty(51 << 20, dtype=torch.uint8, device="cuda"))
        kept.append(torch.empty(300 << 20, dtype=torch.uint8, device="cuda"))
    return {}, kept


def with_neutral_paths(snapshot):
    entries = [x for each in snapshot["device_traces"] for x in each]
    blocks = [x for each in snapshot["segments"] for x in [each, *each["blocks"]]]
    frames = {id(x): x for each in entries + blocks for x in each.get("frames", [])}
    for frame in frames.values():
        file = frame["filename"]
        if found := re.search(r"/lib/python3.*", file):
            frame["filename"] = "/env" + found[0]
        elif file.endswith(Path(__file__).name):
            frame["filename"] = "/project/" + Path(file).name
        elif file.startswith("/"):
            frame["filename"] = Path(file).name
    return snapshot


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", choices=["mlp", "transformer", "fragments"], default="mlp")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--mark", choices=["forward", "update"], help="force the peak after this")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--stacks", default="all")
    parser.add_argument("--context", default="all")
    parser.add_argument("--max-entries", type=int, default=10**7)
    options = parser.parse_args(arguments)

    torch.cuda.memory._record_memory_history(
        context=options.context, stacks=options.stacks, max_entries=options.max_entries
    )
    torch.cuda.reset_peak_memory_stats()
    truth, _alive = fragment() if options.model == "fragments" else train(options)
    truth |= {
        "peak": torch.cuda.max_memory_allocated(),
        "max_reserved": torch.cuda.max_memory_reserved(),
        "final": torch.cuda.memory_allocated(),
    }
    torch.cuda.memory._dump_snapshot(options.out)
    torch.cuda.memory._record_memory_history(None)
    snapshot = with_neutral_paths(pickle.loads(options.out.read_bytes()))
    options.out.write_bytes(pickle.dumps(snapshot))
    options.out.with_suffix(".json").write_text(json.dumps(truth, indent=2) + "\n")


if __name__ == "__main__":
    main()
