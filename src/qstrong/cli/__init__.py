"""The command line: it parses arguments, calls a workflow and prints the result.

The workflows are imported lazily, so that `--help` does not import PyTorch.
"""

import logging
import os
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from qstrong.cli.analysis_commands import dimension, evaluate, reproduce
from qstrong.cli.certificate_commands import certify, report
from qstrong.cli.flags import format_flag
from qstrong.cli.logging_config import log_to_stderr
from qstrong.cli.model_commands import labels, predict, run, train
from qstrong.exceptions import InvalidParameterError, QStrongError
from qstrong.utils.messages import use_option_formatter

logger = logging.getLogger(__name__)

app = typer.Typer(
    help="Train classifiers under label noise, and certify an ℓ₂ radius for each prediction.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, train, predict, certify, labels, report, evaluate, dimension, reproduce):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("qstrong"))
        raise typer.Exit


@app.callback()
def _check_distributed_support(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    is_distributed = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") != "1"
    if is_distributed and context.invoked_subcommand not in ("train", "certify"):
        raise InvalidParameterError(
            f"Only train and certify support multiple processes. Start {context.invoked_subcommand} without torchrun."
        )


def main() -> None:
    """Run the command in `sys.argv`.

    Bad input and failures of the environment print one message and exit with status 2. Any other exception is a bug,
    and propagates with its traceback.
    """
    with log_to_stderr(), use_option_formatter(format_flag):
        try:
            app(prog_name="qstrong")
        except (QStrongError, OSError, MemoryError) as error:
            logger.error("%s", error)
            sys.exit(2)
