"""Selection of the users in a lease's shards."""

from recommender.index.index import Index
from recommender.settings import Settings
from store.core.leases import SHARD_COUNT, compute_shard
from streams.shards.owned_users import OwnedUsers


def test_owned_users_match_store_shards():
    index = Index(Settings())
    user_ids = [f"é{user}" for user in range(2000)]
    users = index.add_users(user_ids)
    shards = list(map(compute_shard, user_ids))
    for owned_shard in range(SHARD_COUNT):
        mask = OwnedUsers(index, [owned_shard]).compute_mask(users)
        assert mask.tolist() == [shard == owned_shard for shard in shards]
