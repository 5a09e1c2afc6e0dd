import numpy as np
import pytest

from clients.tasks.labels import number_labels
from thinwire_link.common.errors import InputError

CLASSES = np.array([2, 0, 1, 2])


def numbered(train, test=None, names=None):
    parts = {"training": (np.asarray(train), 4)}
    if test is not None:
        parts["test"] = (np.asarray(test), len(test))
    labels, names = number_labels(parts, names)
    return [part.tolist() for part in labels], names


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (CLASSES, "0 1 2"),
        (CLASSES[:, None].astype(np.uint8), "0 1 2"),
        (CLASSES[None, :], "0 1 2"),
        (np.eye(3)[CLASSES], "0 1 2"),
        (np.eye(3, dtype=bool)[CLASSES], "0 1 2"),
        (CLASSES.astype(np.float16), "0 1 2"),
        (CLASSES + 1, "1 2 3"),
        (CLASSES[:, None] + 1.0, "1 2 3"),
        (CLASSES - 1, "-1 0 1"),
        (CLASSES * 1000, "0 1000 2000"),
        (["person", "car", " drone", "person "], "car drone person"),
        ([b"person", b"car", b"drone", b"person"], "car drone person"),
        (["10", "1", "2.0", "10"], "1 2 10"),
        (["c10", "c1", "c2", "c10"], "c1 c2 c10"),
    ],
)
def test_every_form_means_the_same(labels, names):
    assert numbered(labels) == ([CLASSES.tolist()], names.split())


def test_both_parts_share_one_numbering():
    assert numbered(CLASSES + 1, [3, 2])[0][1] == [2, 1]
    assert numbered(np.eye(3)[CLASSES], [2, 1])[0][1] == [2, 1]
    assert numbered(CLASSES, ["2", "1"])[0][1] == [2, 1]


@pytest.mark.parametrize("labels", [CLASSES, CLASSES + 1, CLASSES * 5, ["a", "z", "m", "a"]])
def test_class_names_give_the_order(labels):
    assert numbered(labels, names=["z", "m", "a"]) == ([CLASSES.tolist()], ["z", "m", "a"])


def test_a_named_class_may_have_no_samples():
    assert numbered([0, 2, 2, 0], names=["a", "b", "c"]) == ([[0, 2, 2, 0]], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 1.5, 0],), "training label 2, '1.5', is not a whole number"),
        (([0, np.nan, 1, 0],), "training label 1, 'nan'"),
        ((["a", "b", " ", "a"],), "label 2, ' ', is missing"),
        ((["1", "2", "nan", "1"],), "label 2, 'nan'"),
        (([[1, 1], [0, 1], [1, 0], [1, 0]],), "label 0, .* is not one-hot"),
        (([0, 1, 0],), r"4 training samples, but their labels have shape \(3,\)"),
        (([1, 1, 1, 1],), "make 1 classes"),
        ((CLASSES, CLASSES + 1), "from 0 to 2 and test labels from 1 to 3"),
        ((CLASSES, ["a", "b"]), "in the same way"),
        ((CLASSES, None, ["a", "b"]), "do not fit the 2 class_names"),
    ],
)
def test_ambiguous_labels_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        numbered(*arguments)
