"""`python -m perdure` is the `perdure` command."""

from perdure._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
