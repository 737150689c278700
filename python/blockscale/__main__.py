"""Runs the command line as `python -m blockscale`."""

from blockscale.cli import main

main()
