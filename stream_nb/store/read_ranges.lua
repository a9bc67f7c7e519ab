-- Read byte ranges of string keys. A range of a missing key is empty.
-- KEYS: the string keys. ARGV: a JSON array of [index into KEYS, offset, size].
local values = {}
for i, range in ipairs(cjson.decode(ARGV[1])) do
  values[i] = redis.call('GETRANGE', KEYS[range[1]], range[2], range[2] + range[3] - 1)
end
return values
