-- Start recovery if Redis's run id has changed. A restarted Redis may have lost published lists, so the
-- stored lists are no longer trusted, and none is published until each partition reaches its end offset.
-- ARGV[2]: the run id. ARGV[3...]: alternating partition names and end offsets.
-- Returns the number of partitions that have not reached their end offset.
local run_id = ARGV[2]
if redis.call('HGET', meta, 'run_id') ~= run_id then
  redis.call('HSET', meta, 'run_id', run_id, 'lists_trusted_from', format_integer(now))
  redis.call('DEL', catch_up)
  for index = 3, #ARGV, 2 do
    local partition = ARGV[index]
    local end_offset = ARGV[index + 1]
    local stored_offset = tonumber(redis.call('HGET', offsets, partition)) or 0
    if stored_offset < tonumber(end_offset) then
      redis.call('HSET', catch_up, partition, end_offset)
    end
  end
end
return redis.call('HLEN', catch_up)
