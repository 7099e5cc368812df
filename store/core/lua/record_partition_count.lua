-- Record the output topic's partition count (ARGV[2]), and return every count that it has had.
redis.call('HSETNX', layouts, ARGV[2], format_integer(now))
return redis.call('HKEYS', layouts)
