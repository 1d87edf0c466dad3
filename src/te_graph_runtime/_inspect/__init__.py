"""Look into captured graphs, for `describe` and `cuda_core`."""
