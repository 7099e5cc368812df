"""Compare JSON values, allowing fields that later versions add."""

import math


def assert_superset(actual, expected):
    """Assert equality, ignoring extra keys of objects in `actual` and floating-point rounding."""
    projected = project_value(actual, expected)
    assert projected == expected, f"actual: {projected!r}\nexpected: {expected!r}"


def project_value(actual, expected):
    """Return `actual` restricted to the keys of `expected`. Arrays keep their length and order.

    >>> project_value({"items": [{"id": 1, "new": 2}, 3], "new": 4}, {"items": [{"id": 0}], "absent": 5})
    {'items': [{'id': 1}, 3]}
    """
    match actual, expected:
        case dict(), dict():
            return {key: project_value(actual[key], expected[key]) for key in expected if key in actual}
        case list(), list():
            return [*map(project_value, actual, expected, strict=False), *actual[len(expected) :]]
        case float(), float() if math.isclose(actual, expected, rel_tol=1e-5, abs_tol=2e-6):
            return expected
    return actual
