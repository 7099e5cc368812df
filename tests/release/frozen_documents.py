"""Extract examples from `documents/`: copies of the docs and example programs of commit 08f2025.

The `.txt` suffix keeps formatters and doctest collection away from them. `flags.txt` has each command's
flags, from that commit's `--help`.
"""

import json
import re
from pathlib import Path

DOCUMENT_DIRECTORY = Path(__file__).with_name("documents")


def read_document(name):
    return (DOCUMENT_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8")


def get_code_blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_document(name), re.DOTALL | re.MULTILINE)


def get_command(name, text):
    """Return the only line of the document's `sh` blocks that contains `text`, without its comment."""
    (line,) = [line for block in get_code_blocks(name, "sh") for line in block.splitlines() if text in line]
    return line.partition("  #")[0].strip()


def get_json_examples(name):
    """Return a list of the objects in each `json` block."""
    return [
        [json.loads(text) for text in re.split(r"\n(?=\{)", block)] for block in get_code_blocks(name, "json")
    ]


def get_table_names(name, header):
    """Return the code spans in the first column of the tables whose first column is titled `header`."""
    tables = re.findall(rf"^\| {re.escape(header)} \|.*\n((?:\|.*\n)+)", read_document(name), re.MULTILINE)
    cells = [re.split(r"(?<!\\)\|", row)[1] for table in tables for row in table.splitlines()]
    names = [span for cell in cells for span in re.findall(r"`(.+?)`", cell)]
    assert names, f"{name} has no table with header {header!r}"
    return names
