"""Metadata hook: make the README's links work on a package index, where no other file is shown."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

#: The address under which this version's files can be read on the web.
FILES_VARIABLE = "TE_GRAPH_RUNTIME_FILES_URL"
_RELATIVE_LINK = re.compile(r"\[([^\]]*)\]\((?!\w+:|#)([^)]*)\)")


class IndexPage(MetadataHookInterface):
    """Points each relative link at the published files, or without an address, keeps its text."""

    def update(self, metadata: dict[str, Any]) -> None:
        base = os.environ.get(FILES_VARIABLE, "").rstrip("/")
        text = _RELATIVE_LINK.sub(
            lambda link: f"[{link[1]}]({base}/{link[2]})" if base else link[1],
            Path(self.root, "README.md").read_text("utf-8-sig"),
        )
        metadata["readme"] = {"content-type": "text/markdown", "text": text}
        pages = {"Source": "", "Documentation": "/docs/tutorial.md"} if base else {}
        metadata["urls"] = {name: base + path for name, path in pages.items()}
