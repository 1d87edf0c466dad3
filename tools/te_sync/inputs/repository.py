"""Fetch one commit of a TE git repository, shallowly, into a cache."""

from __future__ import annotations

import json
import re
import sys
import tempfile
from pathlib import Path

import git

from ..errors import SyncError
from .lock import Pin, sha256
from .releases import cache
from .upstream import GRAPH_PATH, Upstream, decode

VERSION_PATH = "build_tools/VERSION.txt"
UNKNOWN_VERSION = "0+unknown"


def fetch(repo: str, ref: str) -> Upstream:
    """Return the files at a tag, branch, commit or ``pull/N/head``, pinned by commit."""
    if repo.startswith("-") or not re.fullmatch(r"\w[^\s:*^~?\[\\]*", ref):
        raise SyncError(f"{ref!r} in {repo!r} is not a tag, branch, commit or pull/N/head.")
    if re.match(r"\w+://[^/@]*:[^/@]*@", repo):
        raise SyncError("The URL holds a password, which would be locked. Use a credential helper.")
    if Path(repo).exists():
        repo = str(Path(repo).resolve())
    print(f"Fetching {ref} from {repo}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch, git.Repo.init(scratch, bare=True) as clone:
        commit = _fetch_commit(clone, repo, ref)
        files = {path: _read(commit, path) for path in (GRAPH_PATH, "LICENSE", VERSION_PATH)}
    for path in (GRAPH_PATH, "LICENSE"):
        if not files[path]:
            raise SyncError(f"{ref} in {repo} has no {path}. Is it Transformer Engine?")
    stated = re.match(r"v?(\d+\.\d[\w.+-]*)", files[VERSION_PATH] or ref)
    version = stated[1] if stated else UNKNOWN_VERSION
    pin = Pin(version, sha256(files[GRAPH_PATH]), commit.hexsha, repo, ref)
    cache().mkdir(parents=True, exist_ok=True)
    _cached(pin).write_text(json.dumps([files[GRAPH_PATH], files["LICENSE"]]))
    return Upstream(pin, files[GRAPH_PATH], files["LICENSE"])


def pinned(pin: Pin) -> Upstream:
    """Return the files of a git pin, from the cache if they are there and whole."""
    assert pin.repo is not None and pin.commit is not None
    try:
        source, licence = json.loads(_cached(pin).read_text())
    except (FileNotFoundError, ValueError):
        source = licence = ""
    if sha256(source) == pin.input_sha256:
        return Upstream(pin, source, licence)
    return fetch(pin.repo, pin.commit).checked(pin, pin.repo)


def _cached(pin: Pin) -> Path:
    return cache() / f"commit-{pin.commit}.json"


def _fetch_commit(clone: git.Repo, repo: str, ref: str) -> git.Commit:
    try:
        clone.git.fetch("--depth=1", "--no-tags", "--", repo, ref, env={"GIT_TERMINAL_PROMPT": "0"})
    except git.GitCommandError as error:
        reason = re.search(r"fatal: (.*?)'?$", error.stderr, re.MULTILINE)
        hint = " A commit needs its full hash." if re.fullmatch(r"[0-9a-f]{4,39}", ref) else ""
        raise SyncError(
            f"Cannot fetch {ref} from {repo}: {reason[1] if reason else error}.{hint}"
        ) from None
    return clone.commit(clone.git.rev_parse("FETCH_HEAD^{commit}"))


def _read(commit: git.Commit, path: str) -> str:
    try:
        return decode((commit.tree / path).data_stream.read())
    except KeyError:
        return ""
