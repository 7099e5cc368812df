"""The background thread that consumes an iterator which blocks on a pipe."""

import threading
from collections.abc import Callable, Iterator


def start_reader_thread[Element](
    elements: Iterator[Element],
    on_element: Callable[[Element], None],
    on_finish: Callable[[Exception | None], None],
) -> threading.Thread:
    """Start and return a thread that passes each of `elements` to `on_element`.

    `on_element` may block to apply backpressure. The thread's last action is to call `on_finish` with the
    exception that ended the iteration, or with None at the end of the input.
    """

    def read_elements() -> None:
        try:
            for element in elements:
                on_element(element)
        except Exception as error:
            on_finish(error)
        else:
            on_finish(None)

    # A blocking read of a pipe cannot be cancelled, so only a daemon thread lets the process exit.
    thread = threading.Thread(target=read_elements, daemon=True)
    thread.start()
    return thread
