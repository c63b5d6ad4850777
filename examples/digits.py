"""Trains a small convolutional network on scikit-learn's handwritten digits, kept as PNG files."""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset

STORED_SIZE = 96
INPUT_SIZE = 24


def write_images(folder: Path) -> list[tuple[Path, int]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    files = []
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        path = folder / f"{index:04}.png"
        image.resize((STORED_SIZE, STORED_SIZE), Image.Resampling.BICUBIC).save(path)
        files.append((path, int(label)))
    return files


def augment(image: Image.Image) -> Image.Image:
    shift = (random.randint(-6, 6), random.randint(-6, 6))
    image = image.rotate(random.uniform(-12, 12), Image.Resampling.BICUBIC, translate=shift)
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 2)))
    return ImageEnhance.Contrast(image).enhance(random.uniform(0.7, 1.3))


class DigitFiles(Dataset):
    def __init__(self, files: list[tuple[Path, int]], augmented: bool) -> None:
        self.files = files
        self.augmented = augmented

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[index]
        with Image.open(path) as stored:
            image = augment(stored) if self.augmented else stored
            image = image.resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.asarray(image, dtype=np.float32) / 255)[None], label


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * (INPUT_SIZE // 4) ** 2, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader, device: torch.device) -> float:
    model.eval()
    right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in loader)
    model.train()
    return right / len(loader.dataset)


def train(folder: Path, epochs: int, workers: int) -> None:
    files = write_images(folder)
    random.shuffle(files)
    training = DataLoader(DigitFiles(files[:1500], True), 32, shuffle=True, num_workers=workers)
    validation = DataLoader(DigitFiles(files[1500:], False), 64)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = build_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(1, epochs + 1):
        for images, labels in training:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: accuracy {accuracy(model, validation, device):.1%}")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, folder / "checkpoint.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder), options.epochs, options.workers)


if __name__ == "__main__":
    main()
