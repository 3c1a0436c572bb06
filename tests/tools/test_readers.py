import gzip

import numpy as np
import pytest
from PIL import Image

from trifuse.engines import InputError, load
from trifuse.engines.pictures import find_pictures, read_picture
from trifuse.export.yolo.cases import seeded_picture
from trifuse.tools import run

FASTA = ">a first\nMKVLA\n>b\nGGSW\n"


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("clean.fasta", FASTA.encode(), "ab"),
        ("windows.fa", FASTA.replace("\n", "\r\n").encode("utf-8-sig"), "ab"),
        ("old-mac.fa", FASTA.replace("\n", "\r").encode(), "ab"),
        ("loose.fa", b";note\n\n> a\nmk v\nla*\n\n>b\nGG\nSW", "ab"),
        ("packed.fa.gz", gzip.compress(FASTA.encode()), "ab"),
        ("list.txt", b"MKVLA \n\nggsw\n", "13"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sequences_as_people_save_them(bundles, tmp_path, name, content, ids):
    (tmp_path / name).write_bytes(content)
    run(bundles / "encoder", tmp_path / name, tmp_path / "out.npz")
    result = np.load(tmp_path / "out.npz")
    assert list(result["ids"]) == list(ids)
    np.testing.assert_array_equal(result["h_avg"], load(bundles / "encoder").embed(["MKVLA", "GGSW"]).h_avg)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b">a\nMK\n>b\nM\nK-V\n", "line 3, record b: '-' at position 3"),
        (b">a\n>b\nMK\n", "line 1, record a is empty"),
        (b">a\nMK\n>b", "line 3, record b is empty"),
        (b"Proteins\n>a\nMK\n", "line 2: text comes before this first header"),
        (b"lysozyme MKV\n", "' ' at position 9"),
        (b"\n", "holds no sequence"),
        (FASTA.encode("utf-16"), "cannot be read as FASTA in UTF-8"),
    ],
)
def test_a_bad_record_is_named_and_nothing_is_written(bundles, tmp_path, content, message):
    (tmp_path / "in.fa").write_bytes(content)
    with pytest.raises(InputError, match=message):
        run(bundles / "encoder", tmp_path / "in.fa", tmp_path / "out.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["in.fa"]


RGB = seeded_picture(12, 20, 0).numpy()
GREY = np.repeat(RGB[:, :, :1], 3, axis=2)


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("alpha.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("grey.png", Image.fromarray(GREY[:, :, 0]), GREY),
        ("palette.png", Image.fromarray(GREY[:, :, 0]).convert("P"), GREY),
        ("deep.png", Image.fromarray(GREY[:, :, 0].astype(np.uint16) * 257), GREY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pictures_as_editors_save_them(tmp_path, name, picture, expected):
    picture.save(tmp_path / name)
    np.testing.assert_array_equal(read_picture(tmp_path / name), expected)


def test_a_camera_held_sideways(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png"), RGB)


def test_pictures_of_one_name_keep_their_folders(tmp_path):
    for name in ("a/x.JPG", "a/y.png", "a/._y.png", "a/y.txt", "b/x.JPG"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(find_pictures([tmp_path / "a", tmp_path / "b"])) == [
        f"{tmp_path}/a/x.JPG",
        "y.png",
        f"{tmp_path}/b/x.JPG",
    ]


def test_arrays_from_npy_and_npz(bundles, tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 8, 6, 9)).astype(np.float32)
    np.save(tmp_path / "any.npy", np.asfortranarray(x))
    np.savez_compressed(tmp_path / "named.npz", x=x)
    expected = load(bundles / "tensors").run({"x": x})["output"]
    for name in ("any.npy", "named.npz"):
        run(bundles / "tensors", tmp_path / name, tmp_path / "out.npz")
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["output"], expected)
    with pytest.raises(InputError, match="'x' a second time"):
        run(bundles / "tensors", [tmp_path / "any.npy", tmp_path / "named.npz"], tmp_path / "out.npz")


@pytest.mark.parametrize("output", ["in.npz", "photo.jpg", "tensors/reference.npz", "tensors"])
def test_results_never_replace_another_kind_of_file(copy_of, tmp_path, output):
    bundle = copy_of("tensors")
    np.savez(tmp_path / "in.npz", x=np.ones((1, 8, 4, 4), np.float32))
    (tmp_path / "photo.jpg").touch()
    with pytest.raises(InputError, match="choose another output"):
        run(bundle, tmp_path / "in.npz", tmp_path / output)
