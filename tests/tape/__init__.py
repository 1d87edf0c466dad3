"""Live Python: its kernels replay, and all that it does is as in eager."""
