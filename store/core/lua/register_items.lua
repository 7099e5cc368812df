-- Return the stored item index of each item id in ARGV[2...]. A new id gets the next index, permanently.
local item_indexes = {}
for argument_index = 2, #ARGV do
  local item_id = ARGV[argument_index]
  local item_index = redis.call('HGET', item_numbers, item_id)
  if not item_index then
    item_index = redis.call('RPUSH', item_ids, item_id) - 1
    redis.call('HSET', item_numbers, item_id, item_index)
  end
  item_indexes[argument_index - 1] = tonumber(item_index)
end
return item_indexes
