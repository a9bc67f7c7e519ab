-- Apply one commit atomically. Redis does not roll back, so every check precedes the first write.
-- KEYS: meta, commit lock, tables, then every other key that is written.
-- ARGV: the parent commit id; the lock owner id; the JSON plan; the blank lines that overwrite
--       erased records, concatenated; then large values.
-- The plan has `types` (one for each key), `tables` ([key, name]), `erased` ([key, offsets, sizes]),
-- `required` (staged keys) and `writes`. A write is [command, key, arguments...]; a numeric last
-- argument is an index into ARGV.
-- Returns 1 if applied, or 0 if the parent is not the latest commit, another client has the lock,
-- or a staged key is gone.
if redis.call('HGET', KEYS[1], 'stamp') ~= ARGV[1] then
  return 0
end
local lock_owner = redis.call('GET', KEYS[2])
if lock_owner and lock_owner ~= ARGV[2] then
  return 0
end
local plan = cjson.decode(ARGV[3])
for _, key in ipairs(plan.required) do
  if redis.call('EXISTS', key) == 0 then
    return 0
  end
end
for i, key in ipairs(KEYS) do
  local actual_type = redis.call('TYPE', key).ok
  if actual_type ~= 'none' and actual_type ~= plan.types[i] then
    return redis.error_reply('WRONGTYPE ' .. key .. ' is a ' .. actual_type)
  end
end

for _, write in ipairs(plan.writes) do
  if type(write[#write]) == 'number' then
    write[#write] = ARGV[write[#write]]
  end
end

-- An ACL may have changed since the client's probe. Redis has this function from version 7.
if redis.acl_check_cmd then
  local samples = {
    SETRANGE = {'SETRANGE', KEYS[2], '0', ''},
    EXISTS = {'EXISTS', KEYS[3]},
    SADD = {'SADD', KEYS[3], ''},
    SREM = {'SREM', KEYS[3], ''},
    DEL = {'DEL', KEYS[2]},
  }
  for _, write in ipairs(plan.writes) do
    samples[write[1]] = write
  end
  for name, sample in pairs(samples) do
    if not redis.acl_check_cmd(unpack(sample)) then
      return redis.error_reply('NOPERM this user may not run ' .. name)
    end
  end
end

local function apply_remaining_writes()
  for i = 2, #plan.writes do
    redis.call(unpack(plan.writes[i]))
  end
  local blanks_offset = 0
  for _, erased in ipairs(plan.erased) do
    local key = erased[1]
    local sizes = erased[3]
    for i, offset in ipairs(erased[2]) do
      local blank_line = string.sub(ARGV[4], blanks_offset + 1, blanks_offset + sizes[i])
      redis.call('SETRANGE', key, offset, blank_line)
      blanks_offset = blanks_offset + sizes[i]
    end
  end
  for _, changed_table in ipairs(plan.tables) do
    if redis.call('EXISTS', changed_table[1]) == 1 then
      redis.call('SADD', KEYS[3], changed_table[2])
    else
      redis.call('SREM', KEYS[3], changed_table[2])
    end
  end
  redis.call('DEL', KEYS[2])
end

-- At maxmemory, Redis rejects a script's first write or none of them. The plan therefore starts
-- with a command that is rejected in that state.
redis.call(unpack(plan.writes[1]))
local is_applied, failure = pcall(apply_remaining_writes)
if not is_applied then
  -- No client opens a model that has this field, and no replica follows this commit id.
  local cause = tostring(type(failure) == 'table' and failure.err or failure)
  redis.call('HSET', KEYS[1], 'partial_commit', cause, 'stamp', 'partial')
  return redis.error_reply('PARTIAL ' .. cause)
end
return 1
