-- Run a WriteBatch's commands (ARGV[3...]), only if the lease with the epoch ARGV[2] is still valid.
if redis.call('HEXISTS', leases, ARGV[2]) == 0 then
  return redis.error_reply('FENCED lease')
end
run_write_batch(3)
