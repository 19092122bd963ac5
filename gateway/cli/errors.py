"""How a command fails."""

import contextlib
import sys
from collections.abc import Iterator

import click


@contextlib.contextmanager
def reporting_config_errors() -> Iterator[None]:
    from gateway.config import ConfigError

    try:
        yield
    except ConfigError as error:
        click.echo(error, err=True)
        sys.exit(2)
