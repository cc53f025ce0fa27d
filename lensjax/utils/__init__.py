"""Types, validation, array helpers, control flow, atomic files and tables."""
