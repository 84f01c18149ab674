import pytest


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes lines of text to a file and returns its path."""

    def write_lines(*lines, suffix=".csv"):
        path = tmp_path / f"table{suffix}"
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    return write_lines
