"""The validated settings of the notification policy."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

NotificationReason = Literal["back_in_stock", "launch", "strong_match"]


class NotificationSettings(BaseModel):
    """When notifications are sent."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    notify: bool = True
    """Publish notifications."""
    notify_gap: float = Field(1, gt=0, le=3650)
    """Days between two notifications to one user, at least."""
    notify_item_gap: float = Field(90, gt=0, le=3650)
    """Days before a user may hear of the same item again."""
    notify_expiry: float = Field(1, gt=0, le=3650)
    """Days for which a notification is worth delivering."""
    notify_strength: float = Field(1, gt=0, le=100)
    """Scales the score that a new entry needs. Higher sends fewer."""
    notify_outage: float = Field(1, ge=0, le=3650)
    """Days for which an item must have been unavailable to count as back in stock."""
    notify_item_cap: int | None = Field(None, ge=1)
    """Notifications of one item in 24 hours, at most. Default: 5% of the users, and at least 100."""
    notify_total_cap: int | None = Field(None, ge=1)
    """Notifications in 24 hours, at most. Default: 20% of the users, and at least 500."""
