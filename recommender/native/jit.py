"""The numba decorators for all compiled code.

A kernel is a compiled function that Python calls, and its machine code is cached on disk. A `jit_*` function
is callable only from compiled code. Neither may allocate arrays: callers pass in outputs and scratch space.
"""

import os
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numba
import numpy as np

from recommender.native.kernel_cache import KernelCache

# Kernels never allocate, so numba's reference counting is disabled. It would cost more than their own work.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_NO_PYTHON_WRAPPER: dict[str, Any] = {"no_cpython_wrapper": True}

_CHECK_KERNEL_TYPES = bool(os.environ.get("CHECK_KERNEL_TYPES"))

# numba compiles one specialization for each integer type and literal, so callers cast arguments to int64.
int64: Callable[[Any], int] = cast(Any, np.int64)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a kernel that releases the GIL."""
    return _create_cached_dispatcher(function, nogil=True)


def gil_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a kernel that holds the GIL, for calls shorter than reacquiring it can take."""
    return _create_cached_dispatcher(function, nogil=False)


def unchecked_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a kernel whose arguments must keep the types and layouts of its first call."""
    return cast(Function, UncheckedKernel(function))


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` so that LLVM inlines it into its callers."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS, **_NO_PYTHON_WRAPPER)(function))


def jit_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` without forced inlining, for code that is slow to compile at each call site."""
    return cast(Function, numba.njit(**_OPTIONS, **_NO_PYTHON_WRAPPER)(function))


def jit_fastmath[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with fast-math, so that its floating-point sums may be reordered and vectorized."""
    return cast(Function, numba.njit(fastmath=True, **_OPTIONS, **_NO_PYTHON_WRAPPER)(function))


def jit_view[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `function` that returns an array view, which requires inlining it at numba's IR level."""
    return cast(Function, numba.njit(inline="always")(function))


class UncheckedKernel:
    """A kernel that skips numba's type dispatch after its first call.

    Inferring the types of the index's arrays takes longer than ranking one user. Without it, an argument of
    another type or layout silently gives a wrong result. If the environment variable CHECK_KERNEL_TYPES is
    non-empty at import, every call is dispatched, and such an argument raises TypeError instead.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.checked: Any = kernel(function)  # numba's dispatcher
        self.unchecked: Callable[..., Any] | None = None  # the entry point compiled for the first call

    def __call__(self, *arguments: Any) -> Any:
        if self.unchecked:
            return self.unchecked(*arguments)
        result = self.checked(*arguments)
        if _CHECK_KERNEL_TYPES:
            # The dispatcher calls this hook unless a signature matches exactly. Its public
            # `disable_compile` is not strict enough, because it permits implicit conversions.
            self.checked._compile_for_args = self._raise_type_mismatch
        else:
            self.unchecked = self.checked.get_overload(self.checked.signatures[0])
        return result

    def _raise_type_mismatch(self, *arguments: Any) -> NoReturn:
        mismatches = []
        for position, expected_type in enumerate(self.checked.signatures[0]):
            actual_type = numba.typeof(arguments[position])
            if actual_type != expected_type:
                mismatches.append(f"argument {position} is {actual_type}, expected {expected_type}")
        raise TypeError(
            f"argument types of kernel {self.checked.__name__} differ from its first call: "
            + "; ".join(mismatches)
        )


def _create_cached_dispatcher[Function: Callable[..., Any]](function: Function, *, nogil: bool) -> Function:
    dispatcher: Any = numba.njit(nogil=nogil, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)
