import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jostle
from jostle.experiments.datasets import sources

X = np.random.default_rng(0).integers(0, 256, (12, 6, 5, 3), np.uint8)
Y = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


@pytest.mark.parametrize(
    "keys",
    [
        "x y",
        "X Y",
        "images labels",
        "x_test y_test",
        "test_images test_labels",
        "arr_0 arr_1",
        "valid_x valid_y",
    ],
)
def test_the_usual_names_of_arrays(keys, read):
    np.savez("data.npz", **dict(zip(keys.split(), (X, Y), strict=True)), names=["unused"])
    x, y, ids = read("data.npz", "--examples=2:9")
    assert_array_equal(x, X[2:9], strict=True)
    assert (y, ids) == (Y[2:9], list(range(2, 9)))


def test_a_file_with_splits_gives_the_test_split_unless_asked(read, refusal):
    np.savez("keras.npz", x_train=X[:8], y_train=Y[:8], x_test=X[8:], y_test=Y[8:])
    assert read("keras.npz")[1] == Y[8:]
    assert sources.examples_from("keras.npz", split="train").y.tolist() == Y[:8]
    np.savez("train.npz", x_train=X, y_train=Y)
    assert "has no test split; give --split=train" in refusal("train.npz")


@pytest.mark.parametrize("keys", ["x_test y_test", "X_val Y_val", "testing_images testing_labels"])
def test_a_pair_that_names_no_split_gives_way_to_the_test_pair(keys, read):
    np.savez("data.npz", x=X[:8], y=Y[:8], **dict(zip(keys.split(), (X[8:], Y[8:]), strict=True)))
    assert read("data.npz")[1] == Y[8:]
    assert read("data.npz", "--split=train")[1] == Y[:8]
    np.savez("data.npz", x_train=X[:8], y_train=Y[:8], x=X[8:], y=Y[8:])
    assert read("data.npz")[1] == Y[8:]


def test_a_test_pair_that_cannot_be_told_is_not_guessed(refusal):
    np.savez("data.npz", X[:8], Y[:8], X[8:], Y[8:])
    assert "have no names (arr_0, arr_1, arr_2, arr_3)" in refusal("data.npz")
    np.savez("data.npz", x=X, y=Y, test_images=X, test_features=X, test_labels=Y)
    assert "several test pairs among test_images, test_features, test_labels" in refusal("data.npz")
    np.savez("data.npz", x=X, y=Y, x_test=X, t_test=Y)
    assert "cannot be told among x_test, t_test" in refusal("data.npz")


def test_npy_files_stay_on_disk(read):
    np.save("x.npy", X.transpose(0, 3, 1, 2))
    np.save("y.npy", np.eye(10)[Y])
    selection = sources.Selection("x.npy", "1:", sources.Hints(labels="y.npy"))
    assert isinstance(selection.examples().x, np.memmap)
    x, y, ids = read("x.npy", "--labels=y.npy", target=5)
    assert ids == [0, 1, 2, 3, 5, 6, 7, 9, 11]
    assert y == [Y[row] for row in ids]
    assert_array_equal(x, X.transpose(0, 3, 1, 2)[ids])


def test_samples_are_seeded_nested_and_keep_their_ids(read):
    np.savez("data.npz", x=X, y=Y)
    x, y, ids = read("data.npz", "--examples=2:", "--sample=6")
    assert ids == [3, 4, 6, 8, 10, 11]
    assert_array_equal(x, X[ids])
    assert y == [Y[row] for row in ids]
    assert set(read("data.npz", "--examples=2:", "--sample=3")[2]) < set(ids)
    assert read("data.npz", "--examples=2:", "--sample=6", "--sample_seed=1")[2] != ids


def test_a_range_of_sorted_data_is_warned_of(read):
    np.savez("data.npz", x=X, y=sorted(Y))
    with pytest.warns(jostle.EvaluationWarning, match="picks 2 of its 8 classes; --sample=3"):
        read("data.npz", "--examples=:3")


def test_the_size_of_an_npz_file_is_refused_before_it_is_read(refusal):
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, b"")
        archive.getinfo("x.npy").file_size = 17 * 2**30
    assert "limit of 16 GiB" in refusal("huge.npz")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("page.npz", "is an HTML page"),
        ("pointer.npz", "is a Git LFS pointer"),
        ("empty.npz", "is empty"),
        ("cut.npz", "is truncated"),
        ("cut.npy --labels=y.npy", "is truncated"),
        ("x.npy --labels=page.npz", "is an HTML page"),
        ("x.npy --labels=data.npz", "neither an npy file"),
        ("x.npy", "their labels as --labels"),
        ("x.npy --labels=few.npy", "one row per example"),
        ("doubt.npz", "but has images, data, labels"),
        ("data.npz --split=train", "--split does not apply"),
        ("data.npz --classes=a,b", "--classes does not apply"),
        ("data.npz --crop_share=1", "--crop_share does not apply"),
        ("data.npz --sample=13", "from 1 to 12"),
        ("sheet.xlsx", "save it as 'CSV UTF-8'"),
    ],
)
def test_bad_files_get_one_line(words, complaint, refusal):
    np.savez("data.npz", x=X, y=Y)
    np.savez("doubt.npz", images=X, data=X, labels=Y)
    for name, array in {"x": X, "y": Y, "few": Y[:3]}.items():
        np.save(name, array)
    files = {
        "page.npz": b"\n<!DOCTYPE html><title>Quota exceeded</title>",
        "pointer.npz": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        "empty.npz": b"",
        "cut.npz": Path("data.npz").read_bytes()[:-99],
        "cut.npy": Path("x.npy").read_bytes()[:-99],
        "sheet.xlsx": b"PK\x03\x04",
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    assert complaint in refusal(*words.split())
