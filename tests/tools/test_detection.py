import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

from support import data, trifuse
from trifuse.engines import InputError, load
from trifuse.engines.pictures import read_picture
from trifuse.tools import run


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, name in ((139, "dog"), (7, "person")):
        shutil.copyfile(data(f"darknet/photos/{name}.jpg"), tmp_path / "photos" / f"{number:012}.jpg")
    return tmp_path / "photos"


def test_coco_results_have_cocos_numbers(nano_coco, photos, tmp_path):
    run(nano_coco, photos, tmp_path / "coco.json", format="coco")
    dog = next(row for row in json.loads((tmp_path / "coco.json").read_text()) if row["image_id"] == 139)
    left, top, right, bottom = load(nano_coco).detect(read_picture(data("darknet/photos/dog.jpg"))).boxes[0]
    assert dog["category_id"] == 18
    assert dog["bbox"] == pytest.approx([left, top, right - left, bottom - top], abs=1e-2)


def test_boxes_are_drawn_beside_the_pictures_and_not_read_as_more(nano_coco, photos, tmp_path):
    before = {path: path.read_bytes() for path in photos.iterdir()}
    for _ in range(2):
        assert "in 2 pictures" in run(nano_coco, photos, tmp_path / "out.json", draw=photos)
    assert all(path.read_bytes() == content for path, content in before.items())
    left, top, _, bottom = map(
        round, json.loads((tmp_path / "out.json").read_text())["000000000139.jpg"][0]["xyxy"]
    )
    plain, drawn = (read_picture(photos / f"000000000139.jpg{end}").astype(int) for end in ("", ".boxes.jpg"))
    change = abs(drawn - plain)[top + 30 : bottom - 30].mean((0, 2))
    assert change[left - 1 : left + 2].max() > 30 > 5 * change[20]


def test_an_unreadable_picture_is_reported_and_the_rest_are_done(nano_coco, photos, tmp_path):
    (photos / "0-broken.jpg").write_bytes(data("darknet/photos/dog.jpg").read_bytes()[:5000])
    (photos / "clip.mp4").write_text("not a video")
    done = trifuse("run", nano_coco, photos, "-o", tmp_path / "out.json")
    assert done.returncode == 2
    assert all(text in done.stderr for text in ("0-broken.jpg", "clip.mp4", "2 of the files failed"))
    assert list(json.loads((tmp_path / "out.json").read_text())) == ["000000000007.jpg", "000000000139.jpg"]
    with pytest.raises(InputError, match="0-broken"):
        run(nano_coco, photos / "0-broken.jpg", tmp_path / "none.json")
    assert not (tmp_path / "none.json").exists()


@pytest.mark.parametrize("turned", [False, True])
def test_a_video_is_read_upright_frame_by_frame(nano_coco, tmp_path, turned):
    dog = Image.open(data("darknet/photos/dog.jpg"))
    with av.open(tmp_path / "clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", options={"qmax": "2"})
        stream.width, stream.height = dog.size[:: -1 if turned else 1]
        if turned:
            stream.set_display_rotation(90)
        for picture in (dog, Image.new("RGB", dog.size), dog):
            video.mux(stream.encode(av.VideoFrame.from_image(picture.rotate(-90 * turned, expand=True))))
        video.mux(stream.encode())
    run(nano_coco, tmp_path / "clip.mp4", tmp_path / "out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert list(results) == ["clip.mp4#0", "clip.mp4#1", "clip.mp4#2"]
    assert not results["clip.mp4#1"]
    assert results["clip.mp4#2"][0]["name"] == "dog"
    np.testing.assert_allclose(results["clip.mp4#2"][0]["xyxy"], load(nano_coco).detect(dog).boxes[0], atol=5)
