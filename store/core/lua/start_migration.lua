-- Start the migration if the store has format 1. From here on, every script of release 0.1.0 fails.
-- Returns {the migration's time or nil, 1 if the migration is unfinished or else 0}.
if stored_format ~= FORMAT then
  redis.call('HSET', meta, 'format', FORMAT, 'migrated_at', format_integer(now), 'migration_step', 0)
  redis.call('DEL', leases, readers)
  -- A canonical user id can be in another shard than the spelling in a log entry, and that shard's position
  -- may be past the entry. So every shard must save the whole log again.
  for _, epoch in ipairs(redis.call('HKEYS', positions)) do
    redis.call('HSET', positions, epoch, format_integer(get_meta_number('trimmed')))
  end
end
return {redis.call('HGET', meta, 'migrated_at'), redis.call('HEXISTS', meta, 'migration_step')}
