-- Precedes a script that has more keys and arguments than fit in a request, and restores them.
-- The undeclared keys share the hash slot of the declared ones.
-- ARGV: the script's first arguments; its others, concatenated; a JSON object with their `sizes`
--       and the undeclared `keys`.
do
  local overflow = cjson.decode(table.remove(ARGV))
  local concatenated = table.remove(ARGV)
  for _, key in ipairs(overflow.keys) do
    KEYS[#KEYS + 1] = key
  end
  local offset = 0
  for _, size in ipairs(overflow.sizes) do
    ARGV[#ARGV + 1] = string.sub(concatenated, offset + 1, offset + size)
    offset = offset + size
  end
end
