"""The parsing of numbers and booleans in fields and cells."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streams.messages.field_values import parse_boolean, parse_number

TEXTS_BY_NUMBER = {
    2: ["2", "+2", "2.0", "2,00", "2 pcs", "2e0", "£2", "EUR 2", "2 €", "2."],
    -2: ["-2", "(2)", "2-", "\N{MINUS SIGN}2", "- 2", "-$2.00", "$-2", "($2.00)"],
    1234.5: ["1,234.5", "1.234,5", "1 234,50", "1'234.50", "1\N{NARROW NO-BREAK SPACE}234,5"],
    1234: ["1,234"],
    1.234: ["1.234"],
    1234567: ["1,234,567", "1.234.567"],
    0.5: [".5", "0,500"],
    math.inf: ["1e999", "9" * 400],
    None: ["some", "", ".", "true", "SKU-12", "nan"],
}


@pytest.mark.parametrize(("number", "texts"), TEXTS_BY_NUMBER.items())
def test_number_formats(number, texts):
    assert {text: parse_number(text) for text in texts} == dict.fromkeys(texts, number)


def test_boolean_formats():
    assert {parse_boolean(text) for text in ("true", "Yes", "1", "1.0", "12", "in_stock")} == {True}
    assert {parse_boolean(text) for text in ("FALSE", "n", "0", "-1", "Out of stock")} == {False}
    assert parse_boolean("maybe") is None


@given(st.text() | st.text("0123456789.,' -(e$"))
def test_any_text_is_a_number_or_none(text):
    number = parse_number(text)
    assert number is None or not math.isnan(number)
