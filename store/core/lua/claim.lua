-- Assign shards to a new lease, and end every lease that covered one of them.
-- ARGV[2]: the total shard count. ARGV[3]: the worker's name. ARGV[4...]: the shards.
-- Returns {epoch, saved_position, head, lists_trusted_from}, as in Lease.
local shard_count = tonumber(ARGV[2])
local worker_name = ARGV[3]
local epoch = format_integer(math.max(get_meta_number('epoch') + 1, now))
redis.call('HSET', meta, 'epoch', epoch)

-- Shards that were never claimed belong to epoch 0, whose position keeps their events in the log.
local UNCLAIMED_EPOCH = '0'
redis.call('HSETNX', positions, UNCLAIMED_EPOCH, format_integer(get_meta_number('trimmed')))

local function get_owner_epoch(shard)
  return redis.call('HGET', owners, shard) or UNCLAIMED_EPOCH
end

local saved_position = math.huge
for index = 4, #ARGV do
  local shard = ARGV[index]
  local previous_epoch = get_owner_epoch(shard)
  saved_position = math.min(saved_position, tonumber(redis.call('HGET', positions, previous_epoch)))
  redis.call('HDEL', leases, previous_epoch)
  redis.call('HSET', owners, shard, epoch)
end
redis.call('HSET', leases, epoch, worker_name)
redis.call('HSET', positions, epoch, format_integer(saved_position))

-- An epoch without shards must no longer prevent trimming.
local owns_shard = {}
for shard = 0, shard_count - 1 do
  owns_shard[get_owner_epoch(shard)] = true
end
for _, stored_epoch in ipairs(redis.call('HKEYS', positions)) do
  if not owns_shard[stored_epoch] then
    redis.call('HDEL', positions, stored_epoch)
  end
end
return {tonumber(epoch), saved_position, get_meta_number('head'), get_meta_number('lists_trusted_from')}
