"""Readers, which load files and built-in datasets as frames and arrays."""
