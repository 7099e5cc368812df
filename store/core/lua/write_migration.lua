-- Run a WriteBatch's commands (ARGV[3...]) and increment 'migration_step', only if that equals ARGV[2].
-- Returns 1, or 0 if another process has advanced or finished the migration.
if migration_step ~= ARGV[2] then
  return 0
end
redis.call('HINCRBY', meta, 'migration_step', 1)
run_write_batch(3)
return 1
