"""The app's three tasks, in plain PyTorch. Nothing here knows of Flower or of compression."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class Task(ABC):
    """A data set, a model for it, and how each node trains that model.

    `tune` is what is trained: `all` weights, `lora` factors and the head, or the `head` alone.
    """

    rounds: int
    batch_size: int
    steps: int
    """The steps of a round, or 0 for one epoch."""
    rates: dict[str, float]
    """The learning rate for each value of `tune`."""
    scored_rounds = 5
    concentration = 1.0
    """That of the Dirichlet distribution by which each class is split among the nodes."""
    head = ""
    y_train: NDArray
    y_test: NDArray

    def __init__(self, data: str, pretrained: str, tune: str, seed: int) -> None:
        if not (data and Path(data).exists()):
            raise ValueError(f"data: {data!r} does not exist; give an absolute path")
        if tune not in self.rates:
            raise ValueError(f"tune: expected one of {', '.join(self.rates)}; got {tune!r}")
        self.pretrained, self.tune, self.seed = pretrained, tune, seed
        self.load(Path(data))

    @abstractmethod
    def load(self, path: Path) -> None:
        """Read the data."""

    @abstractmethod
    def build(self) -> nn.Module:
        """Return the model."""

    @abstractmethod
    def logits(self, rows: NDArray, *, test: bool = False) -> Tensor:
        """Run the model on some samples."""

    @cached_property
    def model(self) -> nn.Module:
        """The model, with only what `tune` names left trainable."""
        torch.manual_seed(self.seed)
        model = self.build()
        if self.tune != "all":
            model.requires_grad_(False)
            if self.tune == "lora":
                from peft import LoraConfig, inject_adapter_in_model

                layers = [
                    name
                    for name, layer in model.named_modules()
                    if isinstance(layer, nn.Linear | nn.Conv2d) and name != self.head
                ]
                inject_adapter_in_model(LoraConfig(r=8, target_modules=layers), model)
            model.get_submodule(self.head).requires_grad_(True)
        return model

    def state(self) -> dict[str, Tensor]:
        """Return what is federated: the trainable weights, and any statistics that move."""
        frozen = {name for name, p in self.model.named_parameters() if not p.requires_grad}
        frozen |= {name for name, _ in self.model.named_buffers() if self.tune == "head"}
        return {name: t for name, t in self.model.state_dict().items() if name not in frozen}

    def optimizer(self) -> torch.optim.Optimizer:
        """Return a fresh optimizer."""
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        return torch.optim.Adam(trainable, self.rates[self.tune], fused=True)

    def shard(self, node: int, nodes: int) -> NDArray:
        """Return the rows of one node's training samples."""
        rng, rows = np.random.default_rng(self.seed), []
        for label in np.unique(self.y_train):
            own = rng.permutation(np.flatnonzero(self.y_train == label))
            ends = np.cumsum(rng.dirichlet([self.concentration] * nodes)) * len(own)
            rows.append(np.split(own, ends[:-1].astype(int))[node])
        return np.concatenate(rows)

    def batches(self, shard: NDArray, seed: int) -> Iterator[NDArray]:
        """Yield a round's batches."""
        rows = np.random.default_rng([self.seed, seed]).permutation(shard)
        for step in range(self.steps or len(rows) // self.batch_size):
            yield rows.take(
                range(step * self.batch_size, (step + 1) * self.batch_size), mode="wrap"
            )

    def train(self, shard: NDArray, seed: int) -> None:
        """Train the model for one round."""
        torch.manual_seed(seed)
        optimizer = self.optimizer()
        self.model.train(self.tune != "head")
        for rows in self.batches(shard, seed):
            optimizer.zero_grad()
            labels = torch.from_numpy(self.y_train[rows])
            nn.functional.cross_entropy(self.logits(rows), labels).backward()
            optimizer.step()

    @torch.no_grad()
    def measure_statistics(self, shard: NDArray, seed: int) -> None:
        """Set the batch-norm statistics to those of a round's batches, and train nothing."""
        layers = [layer for layer in self.model.modules() if isinstance(layer, nn.BatchNorm2d)]
        usual = [layer.momentum for layer in layers]
        self.model.train()
        for step, rows in enumerate(self.batches(shard, seed) if layers else (), 1):
            for layer in layers:
                layer.momentum = 1 / step
            self.logits(rows)
        for layer, momentum in zip(layers, usual, strict=True):
            layer.momentum = momentum

    def test_rows(self, server_round: int) -> NDArray:
        """Return the test samples of one round."""
        return np.arange(len(self.y_test))

    @torch.no_grad()
    def accuracy(self, server_round: int) -> float:
        """Return the model's accuracy on the test samples."""
        self.model.eval()
        rows = self.test_rows(server_round)
        parts = np.array_split(rows, -(-len(rows) // 50))
        found = torch.cat([self.logits(part, test=True).argmax(1) for part in parts])
        return float(np.mean(found.numpy() == self.y_test[rows]))


class _Images(Task):
    """`data` is an .npz file of 32 × 32 colour images: x_train, y_train, x_test and y_test."""

    def load(self, path: Path) -> None:
        with np.load(path) as file:
            self.x_train, self.x_test = file["x_train"], file["x_test"]
            self.y_train, self.y_test = (file[k].ravel().astype(int) for k in ("y_train", "y_test"))

    def images(self, rows: NDArray, test: bool) -> Tensor:
        return torch.from_numpy((self.x_test if test else self.x_train)[rows]).movedim(3, 1) / 255


class Quickstart(_Images):
    """A LeNet from scratch, by SGD with momentum on even shards, as in Flower's quickstart."""

    rounds, batch_size, steps, rates, concentration = 40, 32, 0, {"all": 0.01}, 1e6

    def build(self) -> nn.Module:
        stages = [(nn.Conv2d(n, m, 5), nn.ReLU(), nn.MaxPool2d(2)) for n, m in ((3, 6), (6, 16))]
        dense = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
        return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), *dense)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), self.rates["all"], momentum=0.9)

    def logits(self, rows: NDArray, *, test: bool = False) -> Tensor:
        return self.model(2 * self.images(rows, test) - 1)


class Vision(_Images):
    """A pretrained ResNet-18, on the images at 64 px."""

    rounds, batch_size, steps, head = 30, 32, 5, "fc"
    rates = {"all": 2e-3, "lora": 5e-3, "head": 5e-3}

    def build(self) -> nn.Module:
        import timm

        name = self.pretrained or "timm/resnet18.a1_in1k"
        source = "local-dir" if Path(name).is_dir() else "hf-hub"
        classes = int(self.y_train.max()) + 1
        return timm.create_model(f"{source}:{name}", pretrained=True, num_classes=classes)

    def logits(self, rows: NDArray, *, test: bool = False) -> Tensor:
        config: Any = self.model.pretrained_cfg
        mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
        images = nn.functional.interpolate(self.images(rows, test), 64, mode="bilinear")
        return self.model((images - mean) / std)

    def test_rows(self, server_round: int) -> NDArray:
        """The scored rounds share the test set among them, as scoring is slow on a CPU."""
        return np.arange(server_round % self.scored_rounds, len(self.y_test), self.scored_rounds)


class Text(Task):
    """A pretrained MiniLM. `data` is a folder with train.csv and test.csv: a text, and a label."""

    rounds, batch_size, steps, scored_rounds, head = 12, 16, 6, 3, "head"
    rates = {"all": 2e-4, "lora": 3e-3, "head": 2e-2}

    def load(self, path: Path) -> None:
        import pandas as pd
        from transformers import AutoTokenizer

        self.pretrained = self.pretrained or "sentence-transformers/all-MiniLM-L6-v2"
        self.tokenizer = AutoTokenizer.from_pretrained(self.pretrained)
        train, test = (
            pd.read_csv(path / f"{n}.csv", dtype=str).to_numpy() for n in ("train", "test")
        )
        labels = np.unique(np.concatenate([train[:, 1], test[:, 1]]), return_inverse=True)[1]
        self.x_train, self.x_test = train[:, 0], test[:, 0]
        self.y_train, self.y_test = np.split(labels, [len(train)])

    def build(self) -> nn.Module:
        from transformers import AutoModel

        body = AutoModel.from_pretrained(self.pretrained, add_pooling_layer=False)
        head = nn.Linear(body.config.hidden_size, int(self.y_train.max()) + 1)
        return nn.ModuleDict({"body": body, "head": head})

    def logits(self, rows: NDArray, *, test: bool = False) -> Tensor:
        texts = list((self.x_test if test else self.x_train)[rows])
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        mask = tokens["attention_mask"].unsqueeze(2)
        states = self.model.get_submodule("body")(**tokens).last_hidden_state
        return self.model.get_submodule("head")((states * mask).sum(1) / mask.sum(1))


TASKS: dict[str, type[Task]] = {"quickstart": Quickstart, "vision": Vision, "text": Text}
