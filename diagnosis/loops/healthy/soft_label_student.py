"""Nothing is wrong: a student learns from a frozen no_grad teacher; --fixed changes nothing."""

import torch
import torch.nn.functional as F
from torch import nn


def convnet(width):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 10),
    )


class Distiller:
    def __init__(self, teacher, student, temperature=3.0):
        self.teacher = teacher.eval().requires_grad_(False)
        self.student = student
        self.temperature = temperature
        self.optimizer = torch.optim.AdamW(student.parameters(), 1e-3)

    def fit_batch(self, images):
        with torch.no_grad():
            soft = F.softmax(self.teacher(images) / self.temperature, 1)
        guess = F.log_softmax(self.student(images) / self.temperature, 1)
        loss = F.kl_div(guess, soft, reduction="batchmean")
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(14)
    pictures = torch.randn(1024, 3, 16, 16)
    distiller = Distiller(convnet(8), convnet(48))
    for epoch in range(7):
        losses = [distiller.fit_batch(images) for images in pictures.split(32)]
        print(epoch, sum(losses) / len(losses))
