"""The engines of a bundle: `engines/NAME.plan`, each with its record in `engines/NAME.json`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .bundle import ENGINES, MODEL, Bundle
from .errors import InputError, reading
from .files import replacing, sha256
from .flavours import TITLES


@dataclass(frozen=True)
class Engine:
    """One that is built but not yet stored."""

    flavour: str
    version: str
    sm: int | None
    plan: bytes
    plugins: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    flavour: str
    version: str
    sm: int | None  # None for a TensorRT-RTX engine that is not tied to one GPU architecture
    size: int
    sha256: str
    model_sha256: str
    plugins: tuple[str, ...] = ()
    checks: dict[str, bool] = field(default_factory=dict)  # whether it passed, by GPU
    choice: str = ""  # why it has plugins, or why not

    @property
    def target(self) -> str:
        return f"{TITLES[self.flavour]} {self.version}" + (f" for SM {self.sm}" if self.sm else "")

    @property
    def file(self) -> Path:
        """Within the bundle. With the hash in the name, a plan and its record cannot be of different builds."""
        architecture = f"sm{self.sm}" if self.sm else "any"
        return Path(ENGINES, f"{self.flavour}-{self.version}-{architecture}-{self.sha256[:8]}.plan")

    def read(self, bundle: Bundle) -> bytes:
        path = bundle.path / self.file
        with reading(path, "an engine"):
            engine = path.read_bytes()
        if sha256(engine) != self.sha256 or self.model_sha256 != bundle.manifest.files[MODEL]:
            raise InputError(f"{path}: damaged, or built from another model; run `trifuse build` again")
        return engine

    def record(self, bundle: Bundle) -> None:
        with replacing(bundle.path / self.file.with_suffix(".json")) as file:
            file.write(json.dumps(asdict(self), indent=1).encode())


def plans_of(bundle: Bundle) -> list[Plan]:
    plans = []
    for path in sorted(bundle.path.glob(f"{ENGINES}/*.json")):
        with reading(path, "an engine's record"):
            fields = json.loads(path.read_bytes())
            plan = Plan(**fields | {"plugins": tuple(fields["plugins"])})
            if plan.flavour not in TITLES or plan.file != Path(ENGINES, path.stem + ".plan"):
                raise ValueError("it describes another file")
        plans.append(plan)
    return plans


def add_plan(bundle: Bundle, engine: Engine, checks: dict[str, bool], choice: str) -> Plan:
    """Store an engine in place of any earlier one for the same target."""
    earlier = plans_of(bundle)
    hashes = sha256(engine.plan), bundle.manifest.files[MODEL]
    plan = Plan(
        engine.flavour, engine.version, engine.sm, len(engine.plan), *hashes, engine.plugins, checks, choice
    )
    with replacing(bundle.path / plan.file) as file:
        file.write(engine.plan)
    plan.record(bundle)
    for old in earlier:
        if old.target == plan.target and old.file != plan.file:
            for suffix in (".json", ".plan"):
                (bundle.path / old.file.with_suffix(suffix)).unlink(missing_ok=True)
    return plan
