"""Node classification on one whole graph, with no loader and a test after every update."""

import torch
from timings import Timings
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import RandomNodeSplit
from torch_geometric.utils import to_undirected

NODES, FEATURES, CLASSES, EPOCHS = 2500, 128, 7, 200


def make_graph():
    labels = torch.randint(CLASSES, (NODES,))
    features = torch.randn(NODES, FEATURES) + torch.randn(CLASSES, FEATURES)[labels]
    edges = to_undirected(torch.randint(NODES, (2, 2 * NODES)))
    split = RandomNodeSplit(num_val=500, num_test=1000)
    return split(Data(x=features, edge_index=edges, y=labels))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(FEATURES, 32), GCNConv(32, CLASSES)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x, edge_index):
        return self.second(self.dropout(self.first(x, edge_index).relu()), edge_index)


def train(model, data, optimizer, timings):
    model.train()
    optimizer.zero_grad()
    with timings.part("forward"):
        scores = model(data.x, data.edge_index)
        loss = nn.functional.cross_entropy(scores[data.train_mask], data.y[data.train_mask])
    with timings.part("backward"):
        loss.backward()
    with timings.part("optimizer"):
        optimizer.step()
    timings.mark()
    return loss.item()


@torch.no_grad()
def test(model, data):
    model.eval()
    right = model(data.x, data.edge_index).argmax(dim=1) == data.y
    return [right[mask].float().mean().item() for mask in (data.val_mask, data.test_mask)]


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = make_graph()
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

    timings = Timings()
    for epoch in range(1, EPOCHS + 1):
        loss = train(model, data, optimizer, timings)
        with timings.part("validation"):
            validation, held_out = test(model, data)
        if epoch % 50 == 0:
            print(f"epoch {epoch} loss {loss:.3f} validation {validation:.3f} test {held_out:.3f}")
    timings.report(updates=EPOCHS, batches=EPOCHS, nodes=EPOCHS * NODES)


if __name__ == "__main__":
    main()
