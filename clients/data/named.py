"""The data sets that have names."""

import re
from collections.abc import Callable
from functools import partial

from clients.data.dataset import Source
from thinwire_link.common.errors import InputError, describe

FROM_PYTHON = re.compile(r"python:(arrays|frame)-[0-9a-f]+")
"""The name of arrays or of a DataFrame that were given from Python, which the cache holds."""
_CLASS_NAMES = {
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck",
    "fashion_mnist": "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot",
}


def _digits() -> Source:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(
        digits.images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    return Source(x_train, y_train, x_test, y_test)


def _from_keras(name: str) -> Source:
    import keras  # With any backend: this may be the user's own process.

    try:
        (x_train, y_train), (x_test, y_test) = getattr(keras.datasets, name).load_data()
    except Exception as error:
        raise InputError(
            f"Keras could not download it ({describe(error)}); "
            "without a network, give the path of an .npz file"
        ) from error
    names = _CLASS_NAMES.get(name, "").split() or list(map(str, range(y_train.max() + 1)))
    return Source(x_train, y_train, x_test, y_test, names)


NAMED: dict[str, Callable[[], Source]] = {
    "digits": _digits,
    "cifar10": partial(_from_keras, "cifar10"),
    "cifar100": partial(_from_keras, "cifar100"),
    "mnist": partial(_from_keras, "mnist"),
    "fashion-mnist": partial(_from_keras, "fashion_mnist"),
}


def canonical_name(text: str) -> str | None:
    """Return the name that `text` spells, or None if it is a path.

    >>> canonical_name("CIFAR-10"), canonical_name("fashion_mnist"), canonical_name("./mnist")
    ('cifar10', 'fashion-mnist', None)
    """
    if FROM_PYTHON.fullmatch(text):
        return text
    letters = re.sub(r"[-_ ]", "", text.lower())
    return next((name for name in NAMED if name.replace("-", "") == letters), None)
