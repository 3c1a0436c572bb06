"""The text of a Darknet `.cfg`, as sections of options that know their lines."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from ...engines.errors import InputError, reading

MAX_BYTES = 1 << 20

_CAPITALISED = ("B1", "B2", "workspace_size_limit_MB")  # Darknet's only such keys
# Like Darknet, which ignores text after a number.
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(?![0-9])")
_REAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Section:
    path: Path
    name: str
    line: int
    options: dict[str, tuple[str, int]] = field(default_factory=dict)

    def error(self, message: str, key: str = "") -> InputError:
        if key not in self.options:
            return InputError(f"{self.path}, line {self.line}: [{self.name}] {message}")
        value, line = self.options[key]
        return InputError(f"{self.path}, line {line}: {key}={value} in [{self.name}] {message}")

    def text(self, key: str, default: str | None = None) -> str:
        if key in self.options:
            return self.options[key][0]
        if default is None:
            raise self.error(f"needs {key}=")
        return default

    def _numbers(self, key: str, pattern: re.Pattern[str], texts: list[str]) -> list[str]:
        found = [match.group() for text in texts if (match := pattern.match(text))]
        if len(found) != len(texts) or not all(math.isfinite(float(number)) for number in found):
            raise self.error("is not a number" if len(texts) == 1 else "is not a list of numbers", key)
        return found

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        text = self.text(key, None if default is None else str(default))
        number = int(self._numbers(key, _INTEGER, [text])[0])
        if number < least:
            raise self.error(f"must be at least {least}", key)
        return number

    def real(self, key: str, default: float) -> float:
        return float(self._numbers(key, _REAL, [self.text(key, str(default))])[0])

    def integers(self, key: str) -> list[int]:
        return [int(each) for each in self._numbers(key, _INTEGER, self.text(key).rstrip(",").split(","))]

    def reals(self, key: str) -> list[float]:
        return [float(each) for each in self._numbers(key, _REAL, self.text(key).rstrip(",").split(","))]


def read_sections(path: Path) -> list[Section]:
    with reading(path, "a Darknet cfg"):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: over {MAX_BYTES >> 20} MiB, so not a Darknet cfg")
        # Only comments may hold other than ASCII, so their encoding does not matter.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    sections: list[Section] = []
    for number, raw in enumerate(text.split("\n"), start=1):
        line = "".join(re.split("[#;]", raw)[0].split())
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(path, line[1:-1], number))
        elif equals and sections and key.isascii():
            sections[-1].options.setdefault(key, (value, number))  # the first of duplicates wins
            if key != key.lower() and key not in _CAPITALISED:
                raise sections[-1].error("would be ignored by Darknet; write it in lower case, or remove it", key)
        elif line:
            raise InputError(
                f"{path}, line {number}: expected [section] or key=value, got {raw.strip()[:40]!r}; "
                "a Darknet cfg is UTF-8 text that starts with [net]"
            )
    if not sections or sections[0].name not in ("net", "network"):
        raise InputError(f"{path}: does not start with [net], so not a Darknet cfg")
    return sections
