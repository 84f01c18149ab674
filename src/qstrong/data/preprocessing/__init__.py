"""Preprocessors, which convert frames and arrays to float32 model inputs and define the units of a radius."""
