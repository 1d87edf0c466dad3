"""The public entry points' own logic: what to capture, and what to hand back."""
