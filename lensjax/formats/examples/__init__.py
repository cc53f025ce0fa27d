"""LENS's example files, in text (.ex) and binary (.bex) format."""

from lensjax.formats.examples.api import ProcPolicy, read_examples, write_examples

__all__ = ["ProcPolicy", "read_examples", "write_examples"]
