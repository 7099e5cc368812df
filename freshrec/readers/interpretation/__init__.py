"""Converts tables of text cells to purchase, refund and item records."""
