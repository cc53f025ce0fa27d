"""Readers and writers of LENS's example, weight and output files."""
