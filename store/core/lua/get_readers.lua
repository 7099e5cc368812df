-- Delete the expired log readers, and return the others as alternating names and expiring entries.
prune_and_get_minimum(readers)
return redis.call('HGETALL', readers)
