-- Note on a shard how far the log had got, unless it is not the primary that the log knows.
-- include clock
-- include server
if identify() and replication_id ~= '' and string.find(ARGV[2], replication_id, 1, true) then
  redis.call('UNLINK', KEYS[1]) -- Lets the next write through on a full server.
  redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4])
end
