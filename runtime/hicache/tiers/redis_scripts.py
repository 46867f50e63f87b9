"""The names of the store's keys in Redis, and the Lua scripts that change them."""

ENTRY = "flipserve:entry:"
INCOMING = "flipserve:incoming:"  # these exist only within a transaction
ORDER = "flipserve:order"  # a sorted set of keys in hex, with the next to go first
SIZES = "flipserve:sizes"  # a hash from those to bytes, with the fields `total` and `complete`

_COMMON = f"""
local ENTRY, INCOMING, ORDER, SIZES = '{ENTRY}', '{INCOMING}', '{ORDER}', '{SIZES}'

local function consistent()
    return redis.call('HLEN', SIZES) == redis.call('ZCARD', ORDER) + 2
end

local function record(key, size, used)
    local before = tonumber(redis.call('HGET', SIZES, key))
    if size ~= before then
        redis.call('HSET', SIZES, key, size)
        redis.call('HINCRBY', SIZES, 'total', size - (before or 0))
    end
    redis.call('ZADD', ORDER, used, key)
end

local function drop(key)
    local existed = redis.call('UNLINK', ENTRY .. key)
    local size = tonumber(redis.call('HGET', SIZES, key))
    redis.call('ZREM', ORDER, key)
    if size then
        redis.call('HDEL', SIZES, key)
        redis.call('HINCRBY', SIZES, 'total', 0 - size)
    end
    return existed
end
"""

# Takes the cap, and the links as `p` or `a` before each key. Admits as `interface.admit` does.
# Answers with the numbers of a `PutResult`, or with none if the index must be made again.
PUT = f"""{_COMMON}
if not consistent() or redis.call('HGET', SIZES, 'complete') ~= '1' then return {{}} end
local cap = tonumber(ARGV[1])
local kept, pages, total = {{}}, 0, 0
for at = 1, #ARGV[2], 65 do
    local is_page, key = ARGV[2]:sub(at, at) == 'p', ARGV[2]:sub(at + 1, at + 64)
    local held = redis.call('EXISTS', ENTRY .. key) == 1
    local size = redis.call('STRLEN', (held and ENTRY or INCOMING) .. key)
    if (held or size > 0) and total + size <= cap then
        kept[#kept + 1] = {{key, size, held}}
        total = total + size
        if is_page then pages = pages + 1 end
    elseif is_page then
        break
    end
end

local newest = math.max(tonumber(redis.call('ZRANGE', ORDER, -1, -1, 'WITHSCORES')[2] or 0), 0)
local written, evicted = 0, 0
for at, link in ipairs(kept) do
    local key, size, held = unpack(link)
    record(key, size, newest + #kept + 1 - at)
    if not held then
        redis.call('RENAME', INCOMING .. key, ENTRY .. key)
        written = written + 1
    end
end

local function used() return tonumber(redis.call('HGET', SIZES, 'total')) end
while used() > cap do
    local oldest = redis.call('ZRANGE', ORDER, 0, 0)[1]
    if not oldest then
        redis.call('UNLINK', SIZES)
        return {{}}
    end
    evicted = evicted + drop(oldest)
end
return {{pages, written, evicted, redis.call('ZCARD', ORDER), used()}}
"""

REMOVE = f"""{_COMMON}
for _, key in ipairs(ARGV) do drop(key) end
"""

BEGIN = f"""{_COMMON}
if not consistent() then
    redis.call('UNLINK', ORDER, SIZES)
    redis.call('HSET', SIZES, 'total', 0, 'complete', 0)
end
"""

# Takes pairs of a key and its depth. Those that the index lacks count as older than all others,
# the deepest as the oldest.
ADOPT = f"""{_COMMON}
if not consistent() then return end
for at = 1, #ARGV, 2 do
    local key = ARGV[at]
    if redis.call('HEXISTS', SIZES, key) == 0 and redis.call('EXISTS', ENTRY .. key) == 1 then
        record(key, redis.call('STRLEN', ENTRY .. key), '-' .. ARGV[at + 1])
    end
end
"""

FINISH = f"""{_COMMON}
if consistent() then redis.call('HSET', SIZES, 'complete', 1) end
"""
