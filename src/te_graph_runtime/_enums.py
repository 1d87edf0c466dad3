"""The base of this library's enums, whose members stand in for the strings that users see."""

from __future__ import annotations

import enum


class StrEnum(str, enum.Enum):
    """A member is equal to its string, and prints as it, also inside a dict."""

    __str__, __repr__ = str.__str__, str.__repr__
