"""Picture files as RGB frames."""

import warnings
from collections import Counter
from collections.abc import Sequence, Set
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .errors import InputError, reading
from .files import Array

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
# What a folder is searched for. Pictures that cannot be read are among them, so none is skipped in silence.
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
_SUFFIXES |= {".heic", ".heif", ".avif"}


def find_pictures(paths: Sequence[Path], also: Set[str] = frozenset()) -> dict[str, Path]:
    """Each picture by its file name, or by its whole path where two share a name. `also` are more suffixes."""
    found: list[Path] = []
    for path in paths:
        with reading(path, "a picture or a folder of pictures"):
            path.stat()
            inside = sorted(path.iterdir()) if path.is_dir() else None
        if inside is None:
            found.append(path)
        elif pictures := [
            each for each in inside if each.suffix.lower() in _SUFFIXES | also and each.name[0] != "."
        ]:
            found += pictures
        else:
            raise InputError(f"{path}: holds no picture; folders within it are not searched")
    uses = Counter(path.name for path in set(found))
    return {path.name if uses[path.name] == 1 else path.as_posix(): path for path in found}


def read_picture(path: Path) -> Array:
    """uint8 [height, width, 3], upright as its EXIF orientation says. Transparency is dropped."""
    with reading(path, f"a picture ({', '.join(_FORMATS)})"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's remarks on metadata; it still raises for absurd sizes
        with Image.open(path, formats=_FORMATS) as picture:
            ImageOps.exif_transpose(picture, in_place=True)
            # Pillow's own conversion would clip these to 255.
            if picture.mode.startswith("I;16"):
                grey = (np.asarray(picture) >> 8).astype(np.uint8)
                return np.repeat(grey[:, :, None], 3, axis=2)
            if picture.mode in ("I", "F"):
                raise InputError(f"{path}: its pixels have no fixed range; save it as an 8- or 16-bit PNG")
            return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))
