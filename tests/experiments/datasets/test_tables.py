from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

CLEAN = "height,weight,label\n1.5,1200.25,0\n0.25,-3,1\n"


def write(text, name="data.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN, ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
        (CLEAN.replace("\n", "\r").replace(",", "\t"), ""),
        (CLEAN.replace(",", ";").replace(".", ","), ""),
        ("sep=;\nPatients;;\n\nHeight ; Weight; CLASS;\n1.5;1200.25;0.0;\n  \n.25;\u22123;1.0;\n;;;\n", ""),
        ('"target", "height", "weight"\n"FALSE", "1,5", "1200,25"\n"TRUE", "0,25", "-3"', ""),
        (",height,weight,y\n7,1.5,1.20025e3,0\n3,0.25,-3,1\n", ""),
        (
            "name,weight,ill,height\nAda,1200.25,0,1.5\nBo,-3,1,0.25\n",
            "--label_column=Ill --features=height,weight",
        ),
        ("height,weight,label\n1.5,1200.25,well\n0.25,-3,ill\n", "--classes=well,ill"),
        ("height,weight,label\n1.5,1200.25,-1.0\n0.25,-3,1.0\n", "--classes=-1,1"),
    ],
)
def test_a_table_as_it_is_saved(text, words, read):
    x, y, _ = read(write(text, "data.CSV"), "--bounds=none", *words.split())
    assert (x.tolist(), y) == ([[1.5, 1200.25], [0.25, -3]], [0, 1])


def test_pixels_in_a_table_are_scaled_and_counts_are_not(read, refusal, use_model):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 36), np.uint8)
    header = ",".join(["label", *(f"pixel{number}" for number in range(36))])
    np.savetxt("data.csv", np.column_stack([[4, 2, 7], pixels]), "%d", ",", header=header, comments="")
    assert "give the features' own bounds" in refusal("data.csv")
    assert_array_equal(read("data.csv", "--bounds=0,255")[0], pixels.astype(np.float32), strict=True)
    use_model(input_shape=(6, 6, 1))
    assert_array_equal(read("data.csv")[0], pixels.reshape(3, 6, 6, 1), strict=True)


@pytest.mark.parametrize(
    ("text", "words", "complaint"),
    [
        (CLEAN.replace("-3", "n/a"), "", "'n/a' in column weight on line 3"),
        (CLEAN.replace("-3", ""), "", "'' in column weight on line 3"),
        (CLEAN.replace("-3", "NaN"), "", "'NaN' in column weight on line 3"),
        (CLEAN.replace("-3", "2_1"), "", "'2_1' in column weight on line 3"),
        (CLEAN.replace("1200.25", '"1,200"'), "", "has a comma, but other numbers have points"),
        (CLEAN.replace("1200.25", "1,200"), "", "line 2 of data.csv has 4 fields"),
        (CLEAN[:-3], "", "line 3 of data.csv has 2 fields"),
        ('a,label\n"1,200",0\n5,1\n', "", "could be a decimal or thousands"),
        ("a;label\n1.200;0\n5;1\n", "", "could be a decimal or thousands"),
        ("a,,label\n1,2,0\n", "", "a column that the header does not name"),
        ("a,label\n1,cat\n", "", "the label 'cat' on line 2"),
        ("a,label\n1,0.5\n", "", "the label '0.5' on line 2"),
        ("a,label\n1,cat\n", "--classes=dog,bird", "is not among --classes"),
        ("x,y,label\n1,2,0\n", "", "has the columns y and label"),
        ("1,2,0\n3,4,1\n", "", "has no header row"),
        ("a,label\n", "", "has no rows"),
        (CLEAN, "--features=height,label", "needs one feature column named 'label'"),
        (CLEAN.encode("utf-16"), "", "must be saved as UTF-8"),
    ],
)
def test_a_doubtful_table_gets_one_line(text, words, complaint, refusal):
    assert complaint in refusal(write(text), "--bounds=none", *words.split())
