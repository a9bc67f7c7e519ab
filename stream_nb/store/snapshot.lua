-- Atomically read a model's metadata: everything but count entries, records and the changelog.
-- KEYS: meta, classes, offsets, segments, tables.
return {
  redis.call('HGETALL', KEYS[1]),
  redis.call('HGETALL', KEYS[2]),
  redis.call('HGETALL', KEYS[3]),
  redis.call('HVALS', KEYS[4]),
  redis.call('SMEMBERS', KEYS[5]),
}
