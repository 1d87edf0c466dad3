"""The only package that knows private names of torch, TE, Megatron-Core and transformers."""
