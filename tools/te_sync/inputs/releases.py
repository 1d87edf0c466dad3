"""Fetch TE releases from the package index into a cache."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version
from platformdirs import user_cache_path

from ..errors import SyncError
from . import upstream
from .upstream import DISTRIBUTION, Upstream

CACHE_VARIABLE = "TE_GRAPH_RUNTIME_CACHE"
LATEST = "latest"

#: The releases that the one series is kept working on.
SUPPORTED = (
    *("2.14.1", "2.15.0", "2.16.0", "2.16.1", "2.17.0"),
    *("2.17.1", "2.18.0", "2.19.0", "2.20.2", "2.21.0"),
)


class NoSuchReleaseError(SyncError):
    """The package index answered, but has no such release."""


def cache() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("te-graph-runtime"))


def normalise(request: str) -> str:
    """Turn ``v2.17`` or ``2.17`` into ``2.17.0``."""
    try:
        version = Version(request)
    except InvalidVersion:
        raise SyncError(
            f"{request!r} is not a release. Use a version such as v2.17 or 2.17.1, or `{LATEST}`;"
            " a branch or a commit needs --repo."
        ) from None
    padded = ".".join(map(str, (*version.release, 0, 0)[: max(3, len(version.release))]))
    return padded + str(version).removeprefix(version.base_version)


def wheel_path(version: str) -> Path:
    return cache() / f"transformer_engine-{version}-py3-none-any.whl"


def fetch(request: str) -> Upstream:
    """Return a release, downloading it unless it is cached."""
    if request == LATEST:
        return _download(DISTRIBUTION)
    version = normalise(request)
    if (wheel := wheel_path(version)).exists():
        with contextlib.suppress(zipfile.BadZipFile, zlib.error, KeyError):
            if (found := upstream.from_wheel(wheel)).pin.version == version:
                return found
        print(f"The cached {wheel} is damaged; downloading it again.", file=sys.stderr)
    try:
        return _download(f"{DISTRIBUTION}=={version}")
    except NoSuchReleaseError:
        if len(Version(request).release) != 2 or not version.endswith(".0"):
            raise
        return _download(f"{DISTRIBUTION}=={version.removesuffix('0')}*")  # As for 2.20.


def _download(requirement: str) -> Upstream:
    print(f"Downloading {requirement}", file=sys.stderr)
    cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache()) as scratch:
        options = ["--no-deps", "--only-binary=:all:", "--retries=1", "--disable-pip-version-check"]
        pip = subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, "--dest", scratch, requirement],
            capture_output=True,
            text=True,
            env={**os.environ, "PIP_CONSTRAINT": ""},  # It is read, not installed.
        )
        if pip.returncode:
            raise _failure(requirement, pip.stderr)
        (wheel,) = Path(scratch).iterdir()
        try:
            found = upstream.from_wheel(wheel)
        except KeyError:
            raise SyncError(f"{wheel.name} lacks graph.py or a licence; use --repo.") from None
        return replace(found, origin=wheel.replace(wheel_path(found.pin.version)))


def _failure(requirement: str, log: str) -> SyncError:
    start, listed = f"Cannot download {requirement}:", re.search(r"from versions: ([^)]*)", log)
    if listed is None:
        return SyncError(f"{start} {''.join(log.strip().splitlines()[-1:])}")
    if listed[1] == "none":
        return SyncError(
            f"{start} the package index gave no answer. Check the network and pip's configuration."
            f" To work offline, set {upstream.OVERRIDE_VARIABLE} to a wheel or a checkout of the"
            " pinned release, and move the pin with --repo PATH."
        )
    newest = ", ".join(listed[1].split(", ")[-12:])
    return NoSuchReleaseError(f"{start} no such release. The newest are {newest}.")
