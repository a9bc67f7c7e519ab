-- Create a model. Returns 1, or 0 if another worker has already created it.
-- KEYS: meta, offsets. ARGV: their fields and values, as two JSON arrays.
if redis.call('EXISTS', KEYS[1]) == 1 then
  return 0
end
redis.call('HSET', KEYS[1], unpack(cjson.decode(ARGV[1])))
local offsets = cjson.decode(ARGV[2])
for i = 1, #offsets, 2 do
  redis.call('HSET', KEYS[2], offsets[i], offsets[i + 1])
end
return 1
