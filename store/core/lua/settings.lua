-- Compare and set the shared settings, and register the settings that the calling worker was given.
-- ARGV[2]: the expected 'settings_stamp', or ''. ARGV[3]: the new stamp. ARGV[4]: the settings as JSON.
-- ARGV[5]: the pinned stream time, or ''. ARGV[6]: the retention, or ''. ARGV[7]: the versions as JSON.
-- ARGV[8]: 'restored_at'. ARGV[9]: the worker's name. ARGV[10]: its GivenSettings as JSON.
-- Returns 1, or 0 if the stored stamp differs from the expected one.
local settings = ARGV[4]
local retention = ARGV[6]
if (redis.call('HGET', meta, 'settings_stamp') or '') ~= ARGV[2] then
  return 0
end
if redis.call('HGET', meta, 'settings') ~= settings then
  if redis.call('HGET', meta, 'retention') ~= retention then
    redis.call('HDEL', meta, 'horizon')
  end
  redis.call('HSET', meta,
    'settings', settings,
    'pinned', ARGV[5],
    'retention', retention,
    'settings_at', format_integer(math.max(get_meta_number('settings_at') + 1, now)))
end
redis.call('HSET', meta, 'settings_stamp', ARGV[3], 'settings_versions', ARGV[7], 'restored_at', ARGV[8])
redis.call('HSET', given_settings, ARGV[9], ARGV[10])
return 1
