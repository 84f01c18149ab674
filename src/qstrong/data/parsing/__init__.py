"""Parsing table cells as text, numbers, categories and labels. Shared by the readers and the preprocessors."""
