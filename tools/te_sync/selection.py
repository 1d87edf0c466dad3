"""What a patch's searches return. Stored patches import this module, so its names stay."""

from .language.selection import Match, Selection, search

__all__ = ["Match", "Selection", "search"]
