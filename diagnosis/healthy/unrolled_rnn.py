"""A recurrent cell unrolled by a Python loop outside any module's forward."""

import torch
from torch import nn
from torch.utils.data import DataLoader


def sequence_loss(cell, readout, sequence):
    state = sequence.new_zeros(len(sequence), cell.hidden_size)
    loss = 0
    for t in range(sequence.shape[1] - 1):
        state = cell(sequence[:, t], state)
        loss = loss + (readout(state) - sequence[:, t + 1]).square().mean()
    return loss / sequence.shape[1]


def main():
    torch.set_num_threads(1)
    cell, readout = nn.GRUCell(16, 128), nn.Linear(128, 16)
    optimizer = torch.optim.Adam([*cell.parameters(), *readout.parameters()])
    for sequence in DataLoader(torch.randn(32 * 170, 48, 16), batch_size=32):
        optimizer.zero_grad()
        sequence_loss(cell, readout, sequence).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
