-- Atomically append a log entry, advance its partitions' offsets and advance the stream time.
-- ARGV[2]: the JSON header that EventLog.append builds. ARGV[3]: encoded events. ARGV[4]: weights.
-- Returns {'appended', position, retention_cutoff}, {'offset_mismatch', 0} or {'full', 0}.
-- Stored field names: 'clock' is the stream time, and 'horizon' is the retention cutoff.
local header = cjson.decode(ARGV[2])
local encoded_events = ARGV[3]
local new_weights = ARGV[4]

local HOUR = 3600000
local DAY = 86400000
local ENTRY_OVERHEAD_BYTES = 64
local IMPORT_IDLE_TIMEOUT = 5000

-- Store the latest catalogue launch that the wall clock has reached, and the next one. Return the former.
local function record_launches()
  local latest_time = math.max(header.latest_launch_time, get_meta_number('newest_launch'))
  local next_time = tonumber(redis.call('HGET', meta, 'next_launch')) or math.huge
  next_time = math.min(next_time, header.next_launch_time or math.huge)
  if next_time <= now then
    latest_time = now  -- This also covers the later launches, which are not stored.
    redis.call('HDEL', meta, 'next_launch')
  elseif header.next_launch_time then
    redis.call('HSET', meta, 'next_launch', format_integer(next_time))
  end
  if latest_time > 0 then
    redis.call('HSET', meta, 'newest_launch', format_integer(latest_time))
  end
  return latest_time
end

-- Return the stream time that the catalogue's launches require, or 0 while a history may still be arriving.
-- A launch of the last day is live: it requires the wall clock, and its own entry needs no idle period.
local function compute_launch_stream_time(is_lagging)
  local latest_launch_time = record_launches()
  -- A period in which no worker ran is not idle, because a backlog may have built up.
  local is_restart = now - get_meta_number('clock_moved_at') >= IMPORT_IDLE_TIMEOUT
  if header.latest_purchase_time > 0 or is_lagging or is_restart then
    redis.call('HSET', meta, 'input_active_at', format_integer(now))
  end
  local is_idle = now - get_meta_number('input_active_at') >= IMPORT_IDLE_TIMEOUT
  if is_lagging or not (is_idle or header.latest_launch_time > now - DAY) then
    return 0
  end
  return latest_launch_time > now - DAY and now or latest_launch_time
end

local function compute_stream_time(latest_purchase_time, launch_stream_time, max_stream_time)
  local previous_time = get_meta_number('clock')
  local new_time = latest_purchase_time
  if header.advance_with_wall_clock then
    if previous_time > 0 then
      local elapsed_time = now - get_meta_number('clock_moved_at')
      new_time = math.max(new_time, previous_time + elapsed_time, launch_stream_time)
    end
    new_time = math.min(new_time, now)
  end
  new_time = math.min(new_time, max_stream_time)
  -- The stream time never decreases, unless it is over a day ahead. Only a pinned time (--at) causes that.
  if previous_time > now + DAY then
    return new_time
  end
  return math.max(previous_time, new_time)
end

-- The cutoff advances in steps, because each change makes the workers scan their users.
local function compute_retention_cutoff(stream_time)
  local retention = get_meta_number('retention')
  if retention == 0 then
    return 0
  end
  local step = math.min(HOUR, math.ceil(retention / 24))
  local cutoff = math.floor((math.min(stream_time, now) - retention) / step) * step
  return math.max(get_meta_number('horizon'), cutoff)
end

-- `progress` has the fields of PartitionProgress.
local function record_progress(progress)
  local partition = progress.partition
  if progress.is_lagging then
    local lagging_entry = redis.call('HGET', lagging, partition) or '0'
    local previous_time = tonumber(string.match(lagging_entry, '%S+'))
    set_expiring_entry(lagging, partition, math.max(header.latest_purchase_time, previous_time))
  elseif partition ~= '' then
    redis.call('HDEL', lagging, partition)
  end
  if progress.next_offset then
    redis.call('HSET', offsets, partition, progress.next_offset)
    redis.call('HSET', topic_marks, partition, progress.topic_id)
    redis.call('HSET', arrival_clocks, partition, progress.arrival_clock)
    local recovery_offset = tonumber(redis.call('HGET', catch_up, partition))
    if recovery_offset and (not progress.is_lagging or tonumber(progress.next_offset) >= recovery_offset) then
      redis.call('HDEL', catch_up, partition)
    end
  end
  if progress.missing then
    redis.call('HSET', missing, progress.missing, format_integer(now))
  end
end

-- 1. Check every precondition before the first write.
if header.epoch and redis.call('HEXISTS', leases, header.epoch) == 0 then
  return redis.error_reply('FENCED lease')
end
for _, progress in ipairs(header.partitions) do
  if progress.expected_offset then
    local stored_offset = redis.call('HGET', offsets, progress.partition) or '0'
    if stored_offset ~= progress.expected_offset then
      return {'offset_mismatch', 0}
    end
  end
end
local previous_head = get_meta_number('head')
if encoded_events ~= '' and previous_head - get_meta_number('trimmed') > header.max_log_bytes then
  return {'full', 0}
end

-- 2. Advance the partitions.
local has_more = false
for _, progress in ipairs(header.partitions) do
  record_progress(progress)
  has_more = has_more or progress.has_more
end
if header.has_erasures then
  redis.call('HINCRBY', meta, 'erasures', 1)
end

-- 3. Compute the times. The stream time does not pass the latest purchase of any lagging partition.
local max_stream_time = prune_and_get_minimum(lagging)
local is_lagging = has_more or max_stream_time < math.huge
local latest_purchase_time = math.max(header.latest_purchase_time, get_meta_number('newest_purchase'))
local pinned_time = tonumber(redis.call('HGET', meta, 'pinned'))
local launch_stream_time = compute_launch_stream_time(is_lagging)
local stream_time = pinned_time
  or compute_stream_time(latest_purchase_time, launch_stream_time, max_stream_time)
local retention_cutoff = compute_retention_cutoff(stream_time)
local sent_at = now
if header.sent_at > now - HOUR then
  sent_at = math.min(header.sent_at, now)
end

-- 4. Append the entry. Positions count bytes, so the difference of two is the memory that the log uses.
local head = previous_head + #encoded_events + #new_weights + header.padding + ENTRY_OVERHEAD_BYTES
redis.call('XADD', log, format_integer(head) .. '-0',
  'previous', format_integer(previous_head),
  'clock', format_integer(stream_time),
  'time', format_integer(now),
  'behind', is_lagging and 1 or 0,
  'recovering', redis.call('EXISTS', catch_up),
  'horizon', format_integer(retention_cutoff),
  'settings_at', format_integer(get_meta_number('settings_at')),
  'events', encoded_events,
  'sent_at', format_integer(sent_at),
  'weights', new_weights,
  'padding', string.rep(' ', header.padding))
if new_weights ~= '' then
  redis.call('SET', weights, new_weights)
end
redis.call('HSET', meta,
  'head', format_integer(head),
  'clock', format_integer(stream_time),
  'clock_moved_at', format_integer(now),
  'newest_purchase', format_integer(latest_purchase_time),
  'horizon', format_integer(retention_cutoff),
  'accepted', format_integer(get_meta_number('accepted') + header.accepted),
  'filtered', format_integer(get_meta_number('filtered') + header.filtered),
  'rejected', format_integer(get_meta_number('rejected') + header.rejected))
return {'appended', head, retention_cutoff}
