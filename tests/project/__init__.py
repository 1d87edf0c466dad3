"""The package, its docs, its examples and its promises."""
