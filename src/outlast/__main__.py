"""The entry point of `outlast` and `python -m outlast`."""

import sys


def main(argv: list[str] | None = None, *, default_host: str | None = None) -> None:
    try:
        from outlast.cli import main as cli  # here, since Ctrl-C may come during the import

        cli.main(argv, default_host=default_host)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
