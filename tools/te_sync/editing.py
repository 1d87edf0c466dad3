"""What a patch receives. Stored patches import this module, so its names stay."""

from .language.module import Function, Module
from .language.selection import Selection
from .language.source import functions_named, parameters_of

__all__ = ["Function", "Module", "Selection", "functions_named", "parameters_of"]
