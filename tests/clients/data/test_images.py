import numpy as np
import pytest
from PIL import Image

from clients import data
from clients.data import DataOptions, images
from clients.data.sources import locate
from thinwire_link.common.errors import InputError


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def fill(folder, shades, size=(6, 4), count=5):
    for name, shade in shades.items():
        for number in range(count):
            save(folder / name / f"{number}.png", Image.new("L", size, shade))
    return str(folder)


def read(folder, like=None):
    return locate(str(folder), DataOptions(), like)[0]()


def test_mixed_formats_become_upright_bytes_of_the_usual_size(tmp_path):
    save(tmp_path / "a/1.png", Image.fromarray(np.full((4, 6), 0x8000, np.uint16)))
    save(tmp_path / "a/2.png", Image.new("RGBA", (6, 4), (9, 9, 9, 0)))
    save(tmp_path / "a/3.GIF", Image.new("RGB", (12, 12), "red").convert("P"))
    sideways, exif = np.zeros((6, 4), np.uint8), Image.Exif()
    sideways[:3], exif[0x0112] = 200, 6
    save(tmp_path / "b/1.png", Image.fromarray(sideways), exif=exif)
    for stray in ("a/Thumbs.db", "a/._1.jpg", ".DS_Store", "b/labels.csv", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    source = read(tmp_path)
    assert (source.x_train.shape, source.x_train.dtype) == ((4, 4, 6, 3), np.uint8)
    assert source.x_train[:3, 0, 0].tolist() == [[128] * 3, [255] * 3, [255, 0, 0]]
    assert source.x_train[3, 0, :, 0].tolist() == [0, 0, 0, 200, 200, 200]
    assert source.y_train.tolist() == ["a", "a", "a", "b"]
    assert "notes.txt, Thumbs.db, labels.csv" in source.notes[0]
    assert "1 images are resized" in source.notes[1]
    assert read(tmp_path, like=(2, 3)).x_train.shape == (4, 2, 3, 1)


def test_large_images_shrink(tmp_path):
    assert read(fill(tmp_path, {"a": 0}, (448, 100), 1)).x_train.shape == (1, 50, 224, 1)


def test_a_test_folder_is_matched_by_the_names_of_classes(tmp_path):
    train = fill(tmp_path / "train", {"ant": 0, "bee": 100, "cat": 200})
    val = fill(tmp_path / "val", {"cat": 200}, size=(9, 9), count=2)
    for dataset in (data.load(str(tmp_path)), data.load(train, DataOptions(test_dataset=val))):
        assert (dataset.class_names, dataset.y_test.tolist()) == (["ant", "bee", "cat"], [2, 2])
        assert (dataset.x_train.shape, dataset.x_test.shape) == ((15, 4, 6, 1), (2, 4, 6, 1))
    assert len(data.load(train, DataOptions(test_fraction=0.4)).x_test) == 6


def test_damaged_and_huge_images_are_named(tmp_path, monkeypatch):
    fill(tmp_path, {"a": 0, "b": 9}, count=1)
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "b/0.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"cut\.png is no whole image"):
        read(tmp_path)
    monkeypatch.setattr(images, "_MOST_PIXELS", 20)
    with pytest.raises(InputError, match=r"0\.png has more than 20 pixels"):
        read(tmp_path)
