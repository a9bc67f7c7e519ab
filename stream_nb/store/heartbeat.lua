-- Replace one worker's status, and delete those that have expired.
-- KEYS: meta, workers.
-- ARGV: this release's format; the worker's id; its status, or '' to delete it; '1' if the worker
--       is exiting; the time before which a status has expired.
-- Returns 1 if the model exists in that format. A model in another format is left untouched.
local format = redis.call('HGET', KEYS[1], 'format')
local has_model = format == ARGV[1]
-- At maxmemory, Redis rejects a script's first write or none of them, and never rejects HDEL. A
-- worker can therefore report that Redis is full.
redis.call('HDEL', KEYS[2], ARGV[2])
local fields = redis.call('HGETALL', KEYS[2])
for i = 1, #fields, 2 do
  if cjson.decode(fields[i + 1]).reported_at < tonumber(ARGV[5]) then
    redis.call('HDEL', KEYS[2], fields[i])
  end
end
if ARGV[3] ~= '' and (has_model or not format and ARGV[4] ~= '1') then
  redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
end
return has_model and 1 or 0
