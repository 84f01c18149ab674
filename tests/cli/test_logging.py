"""What the command line prints on standard error."""

import logging
import warnings
from unittest.mock import Mock

import pytest

from qstrong.cli.logging_config import log_notes, log_to_stderr
from qstrong.exceptions import InvalidDataError
from qstrong.workflows import comparison


@pytest.mark.filterwarnings("always")
def test_notes_and_distinct_warnings_are_printed_and_library_info_is_hidden(capsys):
    library_logger = logging.getLogger("qstrong.smoothing.backends")
    with log_to_stderr():
        log_notes("100% of the rows.", "100% of the rows.")
        library_logger.info("Falling back.")
        library_logger.warning("From the library.")
        for _ in range(2):
            warnings.warn("From warnings.", stacklevel=1)
    expected = "100% of the rows.\n" * 2 + "Warning: From the library.\nWarning: From warnings.\n"
    assert capsys.readouterr() == ("", expected)


def test_logging_configuration_is_restored(capsys, caplog):
    with pytest.warns(UserWarning, match="After the block"):
        with log_to_stderr():
            pass
        warnings.warn("After the block.", stacklevel=1)
    logging.getLogger("qstrong.data").warning("Propagated.")
    assert (caplog.messages, capsys.readouterr().err) == (["Propagated."], "")


@pytest.mark.parametrize("error_type", [InvalidDataError, OSError, MemoryError])
def test_input_or_environment_error_prints_one_message_and_exits_with_status_2(qstrong, monkeypatch, error_type):
    monkeypatch.setattr(comparison, "read_curves", Mock(side_effect=error_type("The cause.")))
    result = qstrong("report", "log.csv")
    assert (result.status, result.out, result.err) == (2, "", "Error: The cause.\n")


def test_plain_value_error_propagates(qstrong, monkeypatch):
    monkeypatch.setattr(comparison, "read_curves", Mock(side_effect=ValueError("A bug.")))
    with pytest.raises(ValueError, match="A bug"):
        qstrong("report", "log.csv")
