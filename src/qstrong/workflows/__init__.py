"""The implementation of the commands: loading data, computing results, and formatting and writing them."""
