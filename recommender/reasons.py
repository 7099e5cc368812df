"""The reasons that a list gives for its items. The module is light, so that message schemas can import it."""

from typing import Literal, get_args

Reason = Literal["neighbours", "trending", "bought_together", "buy_again", "new"]
REASON_NAMES: tuple[Reason, ...] = get_args(Reason)

# Reason codes, as kernels write them: indexes into REASON_NAMES.
NEIGHBOURS = REASON_NAMES.index("neighbours")
TRENDING = REASON_NAMES.index("trending")
BOUGHT_TOGETHER = REASON_NAMES.index("bought_together")
BUY_AGAIN = REASON_NAMES.index("buy_again")
NEW = REASON_NAMES.index("new")
