-- Charge notifications to the caps, only if no other worker has done so since the caller read the counts.
-- ARGV[2]: the lease's epoch. ARGV[3]: the version that was read. ARGV[4]: the lease's new candidate summary.
-- ARGV[5], ARGV[6]: the numbers withheld by the item cap and by the total cap.
-- ARGV[7...]: fields and values of `notification_counts`. Returns 1, or 0 if the version has changed.
if redis.call('HEXISTS', leases, ARGV[2]) == 0 then
  return redis.error_reply('FENCED lease')
end
if get_meta_number('notification_version') ~= tonumber(ARGV[3]) then
  return 0
end
redis.call('HINCRBY', meta, 'notification_version', 1)
redis.call('HSET', candidates, ARGV[2], ARGV[4])
redis.call('HINCRBY', meta, 'withheld_by_item_cap', ARGV[5])
redis.call('HINCRBY', meta, 'withheld_by_total_cap', ARGV[6])
for index = 7, #ARGV, 2 do
  redis.call('HSET', notification_counts, ARGV[index], ARGV[index + 1])
end
return 1
