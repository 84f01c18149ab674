"""File, device, process and validation utilities. They depend on `qstrong.exceptions` alone."""
