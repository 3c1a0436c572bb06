"""The frames of pictures, folders and videos."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..engines.errors import InputError, reading, require
from ..engines.files import Array
from ..engines.pictures import read_picture

VIDEOS = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"})


def _video(path: Path) -> Iterator[Array]:
    require("video", "av")
    import av

    # Given an open file, FFmpeg takes no name for a URL, and the list stops a playlist from opening others.
    with (
        reading(path, "a video"),
        path.open("rb") as file,
        av.open(file, "r", options={"protocol_whitelist": "none"}) as video,
    ):
        if not video.streams.video:
            raise InputError(f"{path}: has no video stream")
        for frame in video.decode(video=0):
            yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def read_frames(key: str, path: Path) -> Iterator[tuple[str, Array]]:
    """Upright RGB frames by name. Those of a video are numbered from 0, as in `clip.mp4#12`."""
    if path.suffix.lower() in VIDEOS:
        yield from ((f"{key}#{index}", frame) for index, frame in enumerate(_video(path)))
    else:
        yield key, read_picture(path)
