"""`python -m sparkml` is the same as the command `sparkml`."""

from sparkml.cli import main

main()
