-- Atomically rename staged keys to a model's keys, unless that model already has a commit.
-- KEYS: meta, offsets, then pairs of a staged key and its target key.
-- Returns 'ok', 'exists' (the model has data) or 'missing' (a staged key expired or was evicted).
if redis.call('EXISTS', KEYS[1]) == 1 and redis.call('HGET', KEYS[1], 'position') ~= '0' then
  return 'exists'
end
for i = 3, #KEYS, 2 do
  local target = KEYS[i + 1]
  if redis.call('EXISTS', KEYS[i]) == 0 then
    return 'missing'
  elseif target ~= KEYS[1] and target ~= KEYS[2] and redis.call('EXISTS', target) == 1 then
    return 'exists'
  end
end

redis.call('DEL', KEYS[1], KEYS[2])
for i = 3, #KEYS, 2 do
  redis.call('RENAME', KEYS[i], KEYS[i + 1])
  redis.call('PERSIST', KEYS[i + 1])
end
return 'ok'
