-- Retain the log after a reader's position, and trim the entries that every reader and shard has passed.
-- ARGV[2]: the reader's name. ARGV[3]: its position, or '' for the start of the log.
-- Returns {reader's position, stream time, trimmed position}.
local reader_name = ARGV[2]
local trimmed_position = get_meta_number('trimmed')
local position = tonumber(ARGV[3]) or trimmed_position
set_expiring_entry(readers, reader_name, position)

-- Before the first claim no shard is saved, so nothing is trimmed.
local saved_positions = redis.call('HVALS', positions)
local min_position = trimmed_position
if #saved_positions > 0 then
  min_position = prune_and_get_minimum(readers)
end
for _, saved_position in ipairs(saved_positions) do
  min_position = math.min(min_position, tonumber(saved_position))
end
if min_position > trimmed_position then
  redis.call('XTRIM', log, 'MINID', format_integer(min_position + 1))
  redis.call('HSET', meta, 'trimmed', format_integer(min_position))
end
return {position, get_meta_number('clock'), get_meta_number('trimmed')}
