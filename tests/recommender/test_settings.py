"""Validation of the model's settings."""

import pytest
from pydantic import ValidationError

from recommender import Settings


@pytest.mark.parametrize(
    "setting_values",
    [
        {"neighbors": 5},
        {"top": 0},
        {"purchase_boundaries": [60, 30]},
        {"launch_boundaries": [30]},
        {"table": [[0, 1, 2]] * 3},
        {"table": [[0.0001, 1, 2]] * 3},
    ],
)
def test_settings_reject_invalid_values(setting_values):
    with pytest.raises(ValidationError):
        Settings(**setting_values)
