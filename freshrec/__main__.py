"""The entry point of `python -m freshrec`."""

from freshrec.cli.main import main

main()
