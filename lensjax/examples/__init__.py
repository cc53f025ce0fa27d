"""Example sets, batches, their storage, and sampling orders."""
