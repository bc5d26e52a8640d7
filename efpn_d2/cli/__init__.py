"""The `efpn` command: argument parsing and printing only.

Each subcommand imports its work when it runs, so that --help is instant.
"""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence

from efpn_d2.cli import anchors, convert, demo, export, inspect, predict, score, tile, train
from efpn_d2.core.errors import UserError

_COMMANDS = (train, predict, score, inspect, convert, tile, anchors, export, demo)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="efpn", description="Find objects in aerial and satellite images.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    return run_command(lambda: args.run(args))


def run_command(command: Callable[[], int | None]) -> int:
    """Run a command and give its exit status. A user's mistake is one message, not a traceback."""
    from efpn_d2.api.process import setup_process

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name that the terminal cannot show must not end the run
    setup_process()
    try:
        return command() or 0
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
    except (PermissionError, NotADirectoryError, IsADirectoryError) as error:
        print(f"Error: {error.filename}: {error.strerror}.", file=sys.stderr)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 1


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: object) -> None:
        from importlib.metadata import version

        print(f"efpn {version('efpn_d2')}")
        parser.exit()
