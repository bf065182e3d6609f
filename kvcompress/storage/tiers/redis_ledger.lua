-- The Redis tier's ledger: the size, last use and expiry of each of our values.
--
-- It lives in one slot, so it changes atomically on a cluster too, while the values spread over every node.
-- A writer therefore takes three steps: `admit` here, deleting and setting the values, and `settle` here.
-- Evicted keys stay `doomed` until someone has deleted them, and also while a writer holds a lease on them,
-- so a writer that dies between steps leaves nothing uncounted.
local order, sizes, expiries, doomed, leases, totals = unpack(KEYS)
local LEASE = 60e6 -- microseconds, like every time here

-- A full server lets a script write only once it has begun with a command that frees memory.
redis.call('HDEL', totals, '')

local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local function total(name)
  return tonumber(redis.call('HGET', totals, name)) or 0
end

-- Never repeats or goes back. `count` ticks up to the result are the caller's.
local function tick(count)
  local clock = math.max(now, total('clock') + count)
  redis.call('HSET', totals, 'clock', clock)
  return clock
end

local function is_pinned(key)
  return string.sub(key, 1, 7) == 'pinned.'
end

local function count(key, change)
  redis.call('HSET', totals, 'bytes', math.max(0, total('bytes') + change))
  if is_pinned(key) then
    redis.call('HSET', totals, 'pinned', math.max(0, total('pinned') + change))
  end
end

local function forget(key)
  count(key, -(tonumber(redis.call('HGET', sizes, key)) or 0))
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', order, key)
  redis.call('ZREM', expiries, key)
end

local function doom(key, clock)
  forget(key)
  redis.call('ZADD', doomed, clock, key)
end

local function is_known(key)
  return redis.call('HEXISTS', sizes, key) == 1
end

local steps = {}

-- The bound less what is pinned, or -1 with no bound. A bound that is given is kept for writers that give none.
function steps.room(capacity)
  if capacity > 0 then
    redis.call('HSET', totals, 'capacity', capacity)
  end
  return total('capacity') == 0 and -1 or math.max(0, total('capacity') - total('pinned'))
end

-- Whether `correct` has been through every value since this ledger began. `done` says that it now has.
function steps.counted(done)
  if done then
    redis.call('HSET', totals, 'counted', 1)
  end
  return total('counted')
end

-- `writes` are {key, size}, most recent first, with a size of -1 for a key that is only used.
-- Returns the clock, how many keys were evicted, and the keys to delete.
function steps.admit(writes, ttl)
  local clock = tick(#writes + 1)
  redis.call('ZREMRANGEBYSCORE', leases, '-inf', now - LEASE)
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, 1000 + #writes)) do
    doom(key, clock)
  end
  for number, write in ipairs(writes) do
    local key, size = write[1], write[2]
    if size >= 0 then
      forget(key)
      count(key, size)
      redis.call('HSET', sizes, key, size)
      redis.call('ZREM', doomed, key)
      redis.call('ZADD', leases, now, key)
    end
    if not is_pinned(key) and is_known(key) then
      redis.call('ZADD', order, clock - number, key)
      if ttl > 0 then
        redis.call('ZADD', expiries, now + ttl, key)
      end
    end
  end
  local capacity, evicted = total('capacity'), 0
  while capacity > 0 and total('bytes') > capacity do
    local oldest = redis.call('ZRANGE', order, 0, 0)[1]
    if not oldest then
      break
    end
    doom(oldest, clock)
    evicted = evicted + 1
  end
  return { clock, evicted, redis.call('ZRANGE', doomed, 0, -1) }
end

-- The writer has deleted what `admit` told it to at `admitted`. Returns its keys that were evicted meanwhile.
function steps.settle(admitted, stored, failed)
  local clock, late = tick(1), {}
  for _, key in ipairs(failed) do
    redis.call('ZREM', leases, key)
    doom(key, clock)
  end
  for _, key in ipairs(stored) do
    redis.call('ZREM', leases, key)
    if not is_known(key) then
      doom(key, clock)
      late[#late + 1] = key
    end
  end
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', doomed, '-inf', admitted)) do
    if not redis.call('ZSCORE', leases, key) then
      redis.call('ZREM', doomed, key)
    end
  end
  return late
end

-- The first step of a deletion, which `settle` ends. Returns the clock and the keys to delete.
function steps.evict(keys)
  local clock = tick(1)
  for _, key in ipairs(keys) do
    doom(key, clock)
  end
  return { clock, redis.call('ZRANGE', doomed, 0, -1) }
end

-- `found` are {key, size} as the server has them, with a size of 0 for a key that is gone.
function steps.correct(found)
  for _, item in ipairs(found) do
    local key, size = item[1], item[2]
    if not redis.call('ZSCORE', leases, key) and not redis.call('ZSCORE', doomed, key) then
      if size == 0 then
        forget(key)
      else
        count(key, size - (tonumber(redis.call('HGET', sizes, key)) or 0))
        redis.call('HSET', sizes, key, size)
        if not is_pinned(key) then
          redis.call('ZADD', order, 'NX', now, key)
        end
      end
    end
  end
end

local result = steps[ARGV[1]](unpack(cjson.decode(ARGV[2])))
-- An emptied store leaves no key behind.
if ARGV[1] ~= 'room' and redis.call('EXISTS', sizes, doomed, leases) == 0 and total('capacity') == 0 then
  redis.call('DEL', totals)
end
return result
