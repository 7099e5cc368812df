"""One module for each subcommand.

A command's docstring is its help text. Commands import numba, aiohttp, polars and the Redis and Kafka
clients inside their functions, so that `freshrec --help` loads none of them.
"""
