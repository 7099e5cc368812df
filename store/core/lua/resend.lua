-- Mark users' lists as pending again, and end all leases: an owner resends pending lists after it claims.
-- ARGV[2...]: alternating user ids and versions.
for index = 2, #ARGV, 2 do
  local user_id = ARGV[index]
  local version = ARGV[index + 1]
  redis.call('HSETNX', pending, user_id, version)
  -- A user without a list may have been erased, and their id is now in the append-only file again.
  if redis.call('HEXISTS', lists, user_id) == 0 then
    redis.call('HINCRBY', meta, 'erasures', 1)
  end
end
redis.call('DEL', leases)
