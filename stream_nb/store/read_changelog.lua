-- Read the changelog entries after a position. In the same atomic step, optionally acquire the
-- commit lock or read one page of a table.
-- KEYS: meta, changelog, commit lock, and the table to scan (optional).
-- ARGV: the position's commit id and byte offset; the lock owner id; the lock's expiry in
--       milliseconds (0: do not acquire it); the table's scan cursor.
local has_lock = 0
if ARGV[4] ~= '0' then
  local lock_owner = redis.call('GET', KEYS[3])
  if not lock_owner or lock_owner == ARGV[3] then
    redis.call('SET', KEYS[3], ARGV[3], 'PX', ARGV[4])
    has_lock = 1
  end
end

local latest_commit_id = redis.call('HGET', KEYS[1], 'stamp') or ''
local entries = {}
if latest_commit_id ~= ARGV[1] then
  for i, entry in ipairs(redis.call('XRANGE', KEYS[2], ARGV[2] .. '-1', '+')) do
    entries[i] = entry[2][2]
  end
end

local cursor = '0'
local count_entries = ''
if KEYS[4] then
  local page = redis.call('HSCAN', KEYS[4], ARGV[5], 'COUNT', 20000)
  cursor = page[1]
  count_entries = table.concat(page[2], '\n')
end
return {latest_commit_id, entries, has_lock, cursor, count_entries}
