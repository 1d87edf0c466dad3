"""Upstream's files, read from a wheel, a checkout or an installed distribution."""

from __future__ import annotations

import email
import functools
import zipfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from ..errors import SyncError
from .lock import Pin, sha256

DISTRIBUTION = "transformer-engine"
REPOSITORY = "https://github.com/NVIDIA/TransformerEngine"
GRAPH_PATH = "transformer_engine/pytorch/graph.py"
OVERRIDE_VARIABLE = "TE_GRAPH_RUNTIME_UPSTREAM"

# A wheel does not record the commit that it was built from.
RELEASE_COMMITS = {"2.16.0": "4220403e831d29e93868f7793693ea83f6b8b05b"}


@dataclass(frozen=True)
class Upstream:
    """One version of TE. We take ``graph.py`` and the licence, and only read its other files."""

    pin: Pin
    source: str
    licence: str
    #: The archive or the folder that holds the other files.
    origin: Path

    @functools.cached_property
    def modules(self) -> dict[str, str]:
        """The text of each Python file in TE's package, by its path."""
        return self.python_files(GRAPH_PATH.partition("/")[0])

    def python_files(self, folder: str) -> dict[str, str]:
        """Return the text of each Python file under a folder, by its path from TE's root."""
        if self.origin.is_dir():
            paths = (self.origin / folder).rglob("*.py")
            return {p.relative_to(self.origin).as_posix(): decode(p.read_bytes()) for p in paths}
        with zipfile.ZipFile(self.origin) as archive:
            names = (name for name in archive.namelist() if name.startswith(f"{folder}/"))
            return {name: decode(archive.read(name)) for name in names if name.endswith(".py")}

    def checked(self, pin: Pin, origin: object) -> Upstream:
        """Return these files under `pin`, if they are the ones that it names."""
        if self.pin.input_sha256 != pin.input_sha256:
            raise SyncError(
                f"graph.py in {origin} has SHA-256 {self.pin.input_sha256}, but upstream.lock pins"
                f" {pin.input_sha256} for {pin}. If the lock is right, delete or replace that copy;"
                " if not, restore the lock from git."
            )
        return replace(self, pin=pin)


def decode(data: bytes) -> str:
    return data.decode("utf-8-sig").replace("\r\n", "\n")


def _release(version: str, source: bytes, licence: bytes, origin: Path) -> Upstream:
    text = decode(source)
    pin = Pin(version, sha256(text), RELEASE_COMMITS.get(version))
    return Upstream(pin, text, decode(licence), origin)


def from_wheel(path: Path) -> Upstream:
    with zipfile.ZipFile(path) as wheel:
        about = {Path(name).name: name for name in wheel.namelist() if ".dist-info/" in name}
        version = email.message_from_bytes(wheel.read(about["METADATA"]))["Version"]
        return _release(version, wheel.read(GRAPH_PATH), wheel.read(about["LICENSE"]), path)


def from_path(path: Path, pin: Pin) -> Upstream:
    """Read the pinned files from a wheel or a checkout that the user names."""
    try:
        if path.is_dir():
            files = (path / GRAPH_PATH).read_bytes(), (path / "LICENSE").read_bytes()
            return _release(pin.version, *files, path).checked(pin, path)
        return from_wheel(path).checked(pin, path)
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise SyncError(
            f"{OVERRIDE_VARIABLE} must name a wheel or a checkout of {pin}, but {path} is neither"
            f" ({error})."
        ) from None


def from_installed(pin: Pin) -> Upstream:
    """Read the pinned release from the environment without importing it."""
    installed = list(metadata.distributions(name=DISTRIBUTION))
    for distribution in installed:
        if distribution.version == pin.version:
            licence = next(file for file in distribution.files or () if file.name == "LICENSE")
            graph = Path(str(distribution.locate_file(GRAPH_PATH)))
            files = graph.read_bytes(), licence.read_binary()
            return _release(pin.version, *files, graph.parents[2]).checked(pin, graph)
    found = ", ".join(distribution.version for distribution in installed) or "none"
    raise SyncError(
        f"The build needs the files of {DISTRIBUTION}=={pin.version} (installed: {found}). Fetch"
        f" them with `pip download --no-deps {DISTRIBUTION}=={pin.version}` and set"
        f" {OVERRIDE_VARIABLE} to the wheel's path, or build with isolation."
    )
