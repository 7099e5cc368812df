"""Type checking of unchecked kernels under CHECK_KERNEL_TYPES."""

import numpy as np
import pytest

from recommender.native import jit

VALUES = np.arange(4, dtype=np.float32)


def get_element(values, index):
    return values[index]


@pytest.mark.parametrize(
    ("values", "index", "position"),
    [(VALUES.astype(np.float64), 1, 0), (VALUES[::2], 1, 0), (VALUES, np.int32(1), 1)],
    ids=["dtype", "layout", "scalar_type"],
)
def test_type_check_rejects_changed_argument_type(monkeypatch, values, index, position):
    monkeypatch.setattr(jit, "_CHECK_KERNEL_TYPES", True)
    kernel = jit.UncheckedKernel(get_element)
    assert kernel(VALUES, 1) == 1
    with pytest.raises(TypeError, match=f"kernel get_element .* argument {position} is"):
        kernel(values, index)
    assert kernel(VALUES, 2) == 2


def test_dispatch_is_skipped_without_type_check(monkeypatch):
    monkeypatch.setattr(jit, "_CHECK_KERNEL_TYPES", False)
    kernel = jit.UncheckedKernel(get_element)
    assert kernel(VALUES, 1) == 1
    monkeypatch.delattr(kernel, "checked")
    assert kernel(VALUES, 2) == 2
