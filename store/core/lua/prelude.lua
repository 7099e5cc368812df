-- Prepended to every script. store.py declares FORMAT, PREVIOUS_FORMAT, ALLOWS_UNMIGRATED, and a local for
-- each key, named as in keys.py.
-- ARGV[1] is the id of the store that the caller opened. All times are in milliseconds.
local stored_id, stored_format, migration_step =
  unpack(redis.call('HMGET', meta, 'store_id', 'format', 'migration_step'))
if stored_format and stored_format ~= FORMAT and stored_format ~= PREVIOUS_FORMAT then
  return redis.error_reply('FORMAT ' .. stored_format)
end
if stored_id ~= ARGV[1] then
  return redis.error_reply('REPLACED store')
end
if (stored_format ~= FORMAT or migration_step) and not ALLOWS_UNMIGRATED then
  return redis.error_reply('UNMIGRATED store')
end

local ENTRY_TTL = 30000
local server_time = redis.call('TIME')
local now = server_time[1] * 1000 + math.floor(server_time[2] / 1000)

-- Lua's own conversion to a string keeps only 14 digits.
local function format_integer(number)
  return string.format('%.0f', number)
end

local function get_meta_number(field)
  return tonumber(redis.call('HGET', meta, field)) or 0
end

-- Run a WriteBatch's commands. From ARGV[index] on, each has its name, an index into KEYS, the argument
-- count and the arguments.
local function run_write_batch(index)
  while index <= #ARGV do
    local command = ARGV[index]
    local key = KEYS[tonumber(ARGV[index + 1])]
    local last_index = index + 2 + tonumber(ARGV[index + 2])
    redis.call(command, key, unpack(ARGV, index + 3, last_index))
    index = last_index + 1
  end
end

-- An expiring entry is a hash field with the value 'NUMBER EXPIRY_TIME'. Its worker renews it, so it
-- stops counting ENTRY_TTL after that worker has died.
local function set_expiring_entry(key, field, number)
  redis.call('HSET', key, field, format_integer(number) .. ' ' .. format_integer(now + ENTRY_TTL))
end

-- Delete the expired entries of `key`. Return the minimum of the others, or math.huge if there are none.
local function prune_and_get_minimum(key)
  local entries = redis.call('HGETALL', key)
  local minimum = math.huge
  for index = 1, #entries, 2 do
    local number, expiry_time = string.match(entries[index + 1], '(%S+) (%S+)')
    if tonumber(expiry_time) < now then
      redis.call('HDEL', key, entries[index])
    else
      minimum = math.min(minimum, tonumber(number))
    end
  end
  return minimum
end
