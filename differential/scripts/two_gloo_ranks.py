"""Trains two DDP ranks on uneven data, and counts their collectives and process groups."""

# group: frameworks

import os

import _tiny
import torch
from torch import distributed


def rank_main(rank):
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model, optimizer = _tiny.setup()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
    with parallel.join():
        for batch in _tiny.loader(35 + 5 * rank):
            _tiny.train_on(parallel, optimizer, batch)
    for turn in range(2):
        if turn == rank:
            collectives = distributed.group.WORLD._get_sequence_number_for_group()
            print("rank", rank, "collectives", collectives, "groups", distributed.get_pg_count())
            _tiny.print_weights(model)
        distributed.barrier()
    distributed.destroy_process_group()


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
