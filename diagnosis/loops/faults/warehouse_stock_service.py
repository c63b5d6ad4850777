"""The warehouse twin makes one slow request per product each day; --fixed makes one in all."""

import sys
from time import sleep

import numpy as np
import torch
from torch import nn

PRODUCTS = 10


class StockService:
    """Stands in for the simulation server, with its round-trip latency."""

    def __init__(self) -> None:
        self.demand = np.random.default_rng(26)
        self.shelves = np.full(PRODUCTS, 5.0)

    def request(self, products: list[int], delivered: np.ndarray) -> np.ndarray:
        sleep(0.0008)
        stock = self.shelves[products] + delivered
        sold = np.minimum(stock, self.demand.poisson(2, len(products)))
        self.shelves[products] = np.minimum(stock - sold, 20)
        return sold


class Warehouse:
    def __init__(self, bulk: bool) -> None:
        self.service = StockService()
        everything = list(range(PRODUCTS))
        self.groups = [everything] if bulk else [[p] for p in everything]

    def levels(self) -> torch.Tensor:
        return torch.tensor(self.service.shelves / 10, dtype=torch.float32)

    def trade_one_day(self, orders: np.ndarray) -> tuple[torch.Tensor, float]:
        revenue = 0.0
        for group in self.groups:
            revenue += self.service.request(group, orders[group]).sum()
        return self.levels(), float(revenue - 0.2 * self.service.shelves.sum()) / PRODUCTS


def tower(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(PRODUCTS, 256), nn.ELU(), nn.Linear(256, 256), nn.ELU(), nn.Linear(256, outputs)
    )


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(26)
    warehouse = Warehouse(bulk="--fixed" in sys.argv)
    buyer, appraiser = tower(PRODUCTS * 5), tower(1)
    adam = torch.optim.Adam([*buyer.parameters(), *appraiser.parameters()], lr=3e-4)
    today = warehouse.levels()
    for day in range(380):
        choice = torch.distributions.Categorical(logits=buyer(today).view(PRODUCTS, 5))
        orders = choice.sample()
        tomorrow, profit = warehouse.trade_one_day(orders.numpy())
        surprise = profit + 0.9 * appraiser(tomorrow).detach() - appraiser(today)
        adam.zero_grad()
        (surprise**2 - surprise.detach() * choice.log_prob(orders).sum()).backward()
        adam.step()
        today = tomorrow
        if day % 100 == 0:
            print(f"day {day}: profit {profit:.2f}")


if __name__ == "__main__":
    main()
