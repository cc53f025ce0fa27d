"""LENS's output types as `(state, x) -> y` functions, and pipelines of them."""
