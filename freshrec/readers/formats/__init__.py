"""Decodes CSV, TSV, JSON Lines, Parquet and xlsx files to tables of text cells."""
