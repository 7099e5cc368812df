"""Which deleted records count as lost when a stored offset may refer to another topic."""

import pytest

from streams.kafka.cursors import Cursor
from streams.kafka.topic_identity import fetch_topic_ids, find_required_offset


@pytest.mark.parametrize(
    ("stored_offset", "stored_id", "topic_id", "has_commit", "expected_offset"),
    [
        pytest.param(0, "", "cluster/a", False, 5, id="first read"),
        pytest.param(0, "", "cluster/a", True, 0, id="empty Redis"),
        pytest.param(8, "cluster/a", "cluster/b", False, 0, id="recreated topic"),
        pytest.param(8, "cluster/a", "mirror/b", False, 5, id="another cluster"),
        pytest.param(8, "token", "cluster/a", False, 8, id="expired token"),
        pytest.param(0, "token", "cluster/a", False, 0, id="expired token of an empty partition"),
        pytest.param(3, "token", "new-token", False, 3, id="broker without topic ids"),
        pytest.param(11, "token", "cluster/a", False, 0, id="shorter topic"),
    ],
)
def test_required_offset(stored_offset, stored_id, topic_id, has_commit, expected_offset):
    cursor = Cursor("purchases", stored_offset, stored_id)
    offset = find_required_offset(cursor, topic_id, retained_offsets=range(5, 10), has_commit=has_commit)
    assert offset == expected_offset


async def test_old_broker_has_no_topic_ids():
    async def send_request(request):
        request.prepare({request.API_KEY: (0, 9)})

    assert await fetch_topic_ids(send_request, ["topic"]) == {}
