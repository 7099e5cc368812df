-- Run the command ARGV[2] on the meta hash, with the arguments ARGV[3...]. Unlike a plain command, this
-- fails in the prelude if the store has been emptied or replaced.
redis.call(ARGV[2], meta, unpack(ARGV, 3))
