-- Migrate a model from format 1 to format 2 atomically. Returns 1, or 0 if it is not in format 1.
-- KEYS: meta. ARGV: a new commit id.
if redis.call('HGET', KEYS[1], 'format') ~= '1' then
  return 0
end
-- At maxmemory, Redis rejects a script's first write or none of them.
local seed = redis.call('HGET', KEYS[1], 'seed')
redis.call('HSET', KEYS[1], 'format', '2', 'stamp', ARGV[1], 'id_seed', seed)
redis.call('HDEL', KEYS[1], 'seed')
return 1
