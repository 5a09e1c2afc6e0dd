"""The time of a DP-SGD step over that of a plain one, in thinwire and in Opacus.

    python -m benchmarks.private_step thinwire
    python -m benchmarks.private_step opacus      # in an environment with opacus

The models are `mlp` and `cnn-small` on 28×28 images, with batches of 50 from 6,000 made-up samples,
on one thread. A private step includes its sampling and its noise. Each time is the least CPU time
of some turns, which alternate between the kinds of step.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

STEPS, BATCH, EXAMPLES, TURNS = 20, 50, 6000, 8
Rounds = dict[str, Callable[[], object]]
_rng = np.random.default_rng(0)
X, Y = _rng.random((EXAMPLES, 28, 28), np.float32), _rng.integers(10, size=EXAMPLES)


def in_thinwire(name: str) -> Rounds:
    from clients.backend import limit_threads
    from clients.data.dataset import Source, prepare
    from clients.privacy.accounting import Steps
    from clients.privacy.ledger import PaidRound
    from fl_app.config import load_config
    from fl_app.experiment import Experiment
    from thinwire_link.common.keystream import KeyStream

    limit_threads(1)
    settings = {"model": name, "local-steps": STEPS, "batch-size": BATCH}
    data = prepare(Source(X, Y, X[:100], Y[:100]))
    plain = Experiment(load_config(settings), data).client(1, 0)
    private = Experiment(load_config(settings | {"privacy": "dp-sgd"}), data).client(1, 0)
    weights = plain.get_parameters({})
    steps = Steps(rate=BATCH / EXAMPLES, noise=1, count=STEPS)
    return {
        "plain": partial(plain.fit, weights, {}),
        "private": partial(
            private.fit_privately, weights, 1, PaidRound(steps, KeyStream(bytes(16)), 0.05)
        ),
    }


def in_opacus(name: str) -> Rounds:
    import torch
    from opacus import PrivacyEngine
    from torch import nn

    torch.set_num_threads(1)

    def layers() -> list[nn.Module]:
        if name == "mlp":
            hidden = [nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU()]
            return [nn.Flatten(), *hidden, nn.Linear(100, 10)]
        first, second = (
            [nn.Conv2d(*n, 3), nn.ReLU(), nn.MaxPool2d(2)] for n in ((1, 32), (32, 64))
        )
        return [*first, *second, nn.Flatten(), nn.Linear(1600, 64), nn.ReLU(), nn.Linear(64, 10)]

    def training(mode: str) -> Callable[[], None]:
        data = torch.utils.data.TensorDataset(torch.tensor(X[:, None]), torch.tensor(Y))
        loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True)
        model, loss = nn.Sequential(*layers()), nn.CrossEntropyLoss()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        if mode:
            model, optimizer, *own_loss, loader = PrivacyEngine().make_private(
                **{"module": model, "optimizer": optimizer, "data_loader": loader},
                **{"criterion": loss, "noise_multiplier": 1, "max_grad_norm": 1},
                grad_sample_mode=mode,
            )
            loss = own_loss[0] if own_loss else loss

        def one_round() -> None:
            for x, y in islice(loader, STEPS):
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()

        return one_round

    return {"plain": training(""), "private": training("hooks"), "ghost": training("ghost")}


def main() -> None:
    libraries = {"thinwire": in_thinwire, "opacus": in_opacus}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    build = libraries[parser.parse_args().library]
    print("| model | step | ms | over plain |")
    for name in ("mlp", "cnn-small"):
        rounds = build(name)
        least = dict.fromkeys(rounds, np.inf)
        for _ in range(TURNS):
            for kind, work in rounds.items():
                start = time.process_time()
                work()
                least[kind] = min(least[kind], (time.process_time() - start) / STEPS)
        for kind, seconds in least.items():
            ratio = seconds / least["plain"]
            print(f"| {name} | {kind} | {1000 * seconds:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
