"""Generate the runtime from a pinned Transformer Engine release and the patch series."""
