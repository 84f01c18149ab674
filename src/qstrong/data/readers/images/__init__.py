"""Readers for image files and image directories."""
