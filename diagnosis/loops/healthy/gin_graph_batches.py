"""Nothing is wrong: a GIN trains on batches of small graphs; --fixed changes nothing."""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINConv, global_mean_pool


class GIN(nn.Module):
    def __init__(self, width=192):
        super().__init__()
        self.convs = nn.ModuleList(GINConv(MLP([n, width, width])) for n in (12, width, width))
        self.head = nn.Linear(width, 2)

    def forward(self, graphs):
        h = graphs.x
        for conv in self.convs:
            h = conv(h, graphs.edge_index).relu()
        return self.head(global_mean_pool(h, graphs.batch))


def random_graph():
    n = int(torch.randint(50, 90, ()))
    x = torch.randn(n, 12)
    return Data(x=x, edge_index=torch.randint(n, (2, 4 * n)), y=(x[:, 0].mean() > 0).long())


def main():
    torch.set_num_threads(1)
    torch.manual_seed(17)
    loader = DataLoader([random_graph() for _ in range(320)], batch_size=16, shuffle=True)
    gin = GIN()
    adam = torch.optim.Adam(gin.parameters(), 1e-3)
    for epoch in range(5):
        for graphs in loader:
            adam.zero_grad()
            loss = nn.functional.cross_entropy(gin(graphs), graphs.y)
            loss.backward()
            adam.step()
        print(epoch, loss.item())


if __name__ == "__main__":
    main()
