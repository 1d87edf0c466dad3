"""Fetch one commit of a TE git repository, shallowly, into a cache."""

from __future__ import annotations

import contextlib
import difflib
import re
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

import git

from ..errors import SyncError
from .lock import Pin, sha256
from .releases import cache
from .upstream import GRAPH_PATH, Upstream, decode

VERSION_PATH = "build_tools/VERSION.txt"
UNKNOWN_VERSION = "0+unknown"
_NO_PROMPT = {"GIT_TERMINAL_PROMPT": "0"}


def fetch(repo: str, ref: str) -> Upstream:
    """Return the files at a tag, branch, commit or ``pull/N/head``, pinned by commit."""
    if repo.startswith("-") or not re.fullmatch(r"\w[^\s:*^~?\[\\]*", ref):
        raise SyncError(f"{ref!r} in {repo!r} is not a tag, branch, commit or pull/N/head.")
    if re.match(r"\w+://[^/@]*:[^/@]*@", repo):
        raise SyncError("The URL holds a password, which would be locked. Use a credential helper.")
    if Path(repo).exists():
        repo = str(Path(repo).resolve())
    print(f"Fetching {ref} from {repo}", file=sys.stderr)
    cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache()) as scratch:
        with git.Repo.init(scratch, bare=True) as clone:
            commit = _fetch_commit(clone, repo, ref)
            files = {path: _read(commit, path) for path in (GRAPH_PATH, "LICENSE", VERSION_PATH)}
            for path in (GRAPH_PATH, "LICENSE"):
                if not files[path]:
                    raise SyncError(f"{ref} in {repo} has no {path}. Is it Transformer Engine?")
            archive = Path(scratch, "files.zip")
            clone.git.archive(f"--output={archive}", commit.hexsha, "*.py", "LICENSE")
        stated = re.match(r"v?(\d+\.\d[\w.+-]*)", files[VERSION_PATH] or ref)
        version = stated[1] if stated else UNKNOWN_VERSION
        pin = Pin(version, sha256(files[GRAPH_PATH]), commit.hexsha, repo, ref)
        archive.replace(archive_path(pin))
    return Upstream(pin, files[GRAPH_PATH], files["LICENSE"], archive_path(pin))


def pinned(pin: Pin) -> Upstream:
    """Return the files of a git pin, from the cache if they are there and whole."""
    assert pin.repo is not None and pin.commit is not None
    with contextlib.suppress(FileNotFoundError, zipfile.BadZipFile, zlib.error, KeyError):
        with zipfile.ZipFile(archive_path(pin)) as archive:
            source, licence = (decode(archive.read(name)) for name in (GRAPH_PATH, "LICENSE"))
        if sha256(source) == pin.input_sha256:
            return Upstream(pin, source, licence, archive_path(pin))
    return fetch(pin.repo, pin.commit).checked(pin, pin.repo)


def archive_path(pin: Pin) -> Path:
    return cache() / f"commit-{pin.commit}.zip"


def _fetch_commit(clone: git.Repo, repo: str, ref: str) -> git.Commit:
    try:
        clone.git.fetch("--depth=1", "--no-tags", "--", repo, ref, env=_NO_PROMPT)
    except git.GitCommandError as error:
        reason = re.search(r"fatal: (.*?)'?$", error.stderr, re.MULTILINE)
        hint = _hint(clone, repo, ref) if "remote ref" in error.stderr else ""
        raise SyncError(
            f"Cannot fetch {ref} from {repo}: {reason[1] if reason else error}.{hint}"
        ) from None
    return clone.commit(clone.git.rev_parse("FETCH_HEAD^{commit}"))


def _hint(clone: git.Repo, repo: str, ref: str) -> str:
    """Suggest what was meant by a ref that the repository lacks."""
    if re.fullmatch(r"[0-9a-f]{4,39}", ref):
        return " A commit needs its full hash."
    listed = clone.git.ls_remote("--refs", "--", repo, env=_NO_PROMPT, with_exceptions=False)
    names = re.findall(r"refs/(?:tags|heads)/(\S+)", str(listed))
    tag = tag_of(ref)
    likely = [tag] if tag in names else difflib.get_close_matches(ref, names, 1)
    return f" Did you mean {likely[0]}?" if likely else ""


def tag_of(version: str) -> str:
    """Return TE's tag for a release: ``v2.17`` for 2.17.0, and ``v2.17.1`` for 2.17.1."""
    return re.sub(r"^v?(\d+\.\d+)(\.0$)?", r"v\1", version)


def _read(commit: git.Commit, path: str) -> str:
    try:
        return decode((commit.tree / path).data_stream.read())
    except KeyError:
        return ""
