-- Try commands on scratch keys, and delete those keys. Returns [name, error] for each that fails.
-- KEYS: the scratch keys. ARGV: a JSON array of commands, which starts with DEL.
local failures = {}
for i, command in ipairs(cjson.decode(ARGV[1])) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then
    failures[#failures + 1] = {command[1], reply.err}
    if i == 1 then
      return failures -- anything written now could not be deleted
    end
  end
end
redis.call('DEL', unpack(KEYS))
return failures
