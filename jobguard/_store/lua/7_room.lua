-- The waiting room: jobs whose message a worker has taken from the broker and can't start yet.
--
-- A parked job is a queued one with a 'publish' step, and an entry in its room. Any worker of the queue claims it from
-- there. The step is what sends it back to the broker if no such worker is left, and release 1 knows that step too.
-- A room has a lane for each task and size of job, and only the first of each lane is ever looked at.

local ROOMS, UNATTENDED_SINCE = PREFIX .. 'rooms', PREFIX .. 'unattended'
-- In one room, so that a deep backlog stays in the broker. Jobs that wait for a GPU would hold up all behind them there.
local MOST_DUE, MOST_DUE_WITH_NEEDS = 1000, 100000
local UNATTENDED = 60  -- seconds for which a job that is due waits in a room that has no worker
local FOR_RELEASE_1 = 3600  -- its settlers don't review rooms, and go by each job's own step
local KEPT_MARK = 30 * 86400
local ROOM_PAGE = 200
local CLOCK_STEP = 2  -- seconds

local function scope_of(lane) return string.match(lane, '^(.*)\n') end

local function lane_for(job, shuns)
  local shunning = shuns and ' ' .. redis.sha1hex(shuns .. ' ' .. (job.shuns_for or '')) or ''
  return job.scope .. '\n' .. (args.want and args.want.lane or '') .. shunning
end

local function is_full(room)
  local due = 0
  for _, lane in ipairs(call('HKEYS', room_key(room))) do
    local has_needs = string.find(lane, '\n%-?%d[^\n]*$') ~= nil
    if has_needs == (args.want ~= nil) then due = due + call('ZCOUNT', lane_key(room, lane), '-inf', exact(now)) end
  end
  return due >= (args.want and MOST_DUE_WITH_NEEDS or MOST_DUE)
end

-- An RQ job may show what it needs only once its process has imported it. That was no attempt, since none of it ran.
local function take_back_attempt(job)
  local number = job.attempts
  retire_log(job, number, 0)
  clear(job, 'attempt:' .. number, 'progress:' .. number, 'evidence:' .. number, 'log:' .. number, 'cause', 'epitaph')
  set(job, {attempts = number - 1, phase = 'claimed'})
  move(job, 'queued', nil, 'Waiting for a worker.')
  take_back_trial(job)
  if job.cancel then
    local cancel = cjson.decode(job.cancel)
    let_go(job)
    conclude(job, 'killed-by-user', cancel.via, cancel.text .. ' The job never started.')
  end
end

-- Put off a parked job's step. Nothing else renews its group's key meanwhile, through which a cancel has to find it.
local function look_again(job, seconds)
  call('ZADD', todo_key(job.scope), exact(now + seconds), job.run)
  if job.member_of then outlast(members_key(job.member_of), math.ceil(seconds) + job.ttl) end
end

-- A job that goes ahead is placed decades early, so that such jobs keep their order. `ahead` is when it really came.
local function enter_room(job, parked, wait)
  parked.ahead = is_ahead(job) and exact(now) or nil
  parked.place, parked.attempts = exact(parked.ahead and now - 1e9 or now + wait), job.attempts
  parked.lane = lane_for(job, parked.shuns)
  local key = lane_key(parked.room, parked.lane)
  set(job, {todo = 'publish', parked = cjson.encode(parked)})
  look_again(job, wait + FOR_RELEASE_1)
  call('SADD', SCOPES, job.scope)
  call('ZADD', key, parked.place, job.run)
  call('HSET', room_key(parked.room), parked.lane, '')
  call('ZADD', ROOMS, 'NX', exact(now), parked.room)
  index(job)
  keep(job)
  -- Each worker knows when the next job is due, and that a lane has others, so it is told only of the first.
  if parked.ahead or call('ZCOUNT', key, wait > 0 and '(' .. exact(now) or '-inf', parked.place) <= 1 then
    call('PUBLISH', room_key(parked.room), '')
  end
end

local function has_due(room)
  for _, lane in ipairs(call('HKEYS', room_key(room))) do
    if call('ZCOUNT', lane_key(room, lane), '-inf', exact(now)) > 0 then return true end
  end
  return false
end

-- In the place of a 'publish' step, since no broker lets a message go before all that wait. What the job needs is
-- left for the first worker that looks at it to say.
function ops.put_ahead()
  local job = load(args.run)
  if not job or job.ticket ~= args.ticket then return 1 end
  local has_rivals = has_due(args.room) or listeners(room_key(args.room)) > 0
  if not (has_rivals or args.has_backlog) then return 0 end
  local parked = {room = args.room, key = args.delivery, route = args.route, by = '', token = ''}
  parked.is_new_send = (parking(job) or {}).is_new_send
  withdraw_offer(job)
  clear(job, 'retry_at')
  see(job, args.delivery)
  keep_message(job, blob(1))
  enter_room(job, parked, 0)
  return 1
end

-- `args.wait` is out by the time that the call took to get here, which would swap two jobs that are due close together.
-- So the message's own ETA is used, moved only by the whole steps by which the caller's clock differs from ours. If that
-- is a little early for the worker that takes the job, Celery holds it for the rest.
local function time_to_wait()
  if args.wait == 0 or not args.eta then return args.wait end
  local skew = math.floor((now + args.wait - args.eta) / CLOCK_STEP + 0.5) * CLOCK_STEP
  return math.max(0, args.eta + skew - now)
end

function ops.park()
  -- A gap in a worker's count means that Redis has lost data, so the gap stays until the worker has seen it.
  if tonumber(call('GET', mark_key(args.parker)) or 0) >= args.mark - 1 then
    call('SET', mark_key(args.parker), args.mark, 'EX', KEPT_MARK)
  end
  local known = find(args.job.id)
  if known and known.token == args.token then
    if known.phase == 'running' then take_back_attempt(known) end
  elseif args.wait == 0 and not args.again and not (known and is_ahead(known)) and is_full(args.room) then
    return {'busy', false}
  elseif known and known.crowded and not args.want and LIVE[known.state] and not has_seen(known, args.delivery) then
    -- It would take the record back from the other message, or from that one's retry. A job with needs has to be let in,
    -- since it can start only from here.
    return {'busy', false}
  end
  local expiry = args.expires_in and exact(now + args.expires_in) or known and call('ZSCORE', EXPIRIES, known.run)
  local job, answer = take('claimed')
  if answer == 'go' then
    let_go(job)
    enter_room(job, {
      room = args.room, key = args.delivery, route = args.route, by = args.parker, token = args.token, want = args.want,
      shuns = shunned_host(job, args.room), is_new_send = not args.follows or nil,
    }, time_to_wait())
    if expiry then call('ZADD', EXPIRIES, expiry, job.run) end
  end
  return {answer, snapshot(job)}
end

-- The first job of a lane, if it is due.
local function first_in(key)
  while true do
    local run = call('ZRANGEBYSCORE', key, '-inf', exact(now), 'LIMIT', 0, 1)[1]
    if not run then return nil end
    local job = load(run)
    if job then review(job) end
    if job and is_in_room(job) then return job end
    call('ZREM', key, run)  -- release 1 has moved it on
    if job and not parking(job) then unpark(job) end
  end
end

-- For how long something has been so at every look. One look proves nothing, since after a lost connection every worker
-- is absent for a moment, and a long gap between two may have been an outage.
local function lasting(key, field)
  local first, last = string.match(call('HGET', key, field) or '', '(%S+) (%S+)')
  if not first or now - last > UNATTENDED / 2 then first = exact(now) end
  call('HSET', key, field, first .. ' ' .. exact(now))
  return now - first
end

-- The caller doesn't have this task. Its jobs fail once no worker has had it for a minute.
local function fail_if_stranded(room, lane)
  if listeners(todo_key(scope_of(lane))) > 0 then return call('HSET', room_key(room), lane, '') end
  for _ = 1, lasting(room_key(room), lane) > UNATTENDED and ROOM_PAGE or 0 do
    local job = first_in(lane_key(room, lane))
    if not job then return end
    conclude(job, 'failed', 'not-started', 'No worker of its queue has a guarded task called ' .. job.name .. '.')
  end
end

-- The first job of each lane, and the caller's host. `scopes` has every task of the caller's, and says whether it may
-- start one now. It then claims the job that it chooses, unless another worker is quicker.
function ops.look()
  local found, next_due = {waiters = {}}, math.huge
  for _, room in ipairs(args.rooms) do
    for _, lane in ipairs(call('HKEYS', room_key(room))) do
      local key, scope = lane_key(room, lane), scope_of(lane)
      local job = first_in(key)
      if job and args.scopes[scope] then
        local parked = parking(job)
        found.waiters[#found.waiters + 1] = {run = job.run, scope = scope, place = parked.place, want = parked.want,
          shuns = parked.shuns, reserves = parked.want and reserving(job.run), aside = string.find(lane, args.size, 1, true),
          ahead = parked.ahead, shuns_for = tonumber(job.shuns_for or SHUNNING.first)}
      elseif job then
        found.passed_over = true
        if args.scopes[scope] == nil then fail_if_stranded(room, lane) end
      end
      local later = call('ZRANGEBYSCORE', key, '(' .. exact(now), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
      next_due = math.min(next_due, tonumber(later or math.huge))
      if not job and not later then call('HDEL', room_key(room), lane) end
    end
  end
  found.due_in = next_due < math.huge and next_due - now or nil
  found.ledger = #found.waiters > 0 and ledger_of(args.host) or nil
  return cjson.encode(found)
end

local function change_lane(job, parked, lane)
  call('ZREM', lane_key(parked.room, parked.lane), job.run)
  parked.lane = lane
  set(job, {parked = cjson.encode(parked)})
  call('ZADD', lane_key(parked.room, lane), parked.place, job.run)
  call('HSET', room_key(parked.room), lane, '')
end

-- A job is too large for the caller's machine, or for what strangers leave of it. It moves to a lane of such jobs, so
-- that it hides no smaller one. Returns 0 if it was there already.
function ops.set_aside()
  local job = load(args.run)
  local parked = job and is_in_room(job) and parking(job)
  if parked and string.find(parked.lane, args.mark, 1, true) then return 0 end
  if parked then change_lane(job, parked, parked.lane .. args.mark) end
  return 1
end

-- The caller's code gives the job other needs than that of the worker that parked it, as after a deploy.
function ops.change_want()
  local job = load(args.run)
  local parked = job and is_in_room(job) and parking(job)
  if not parked then return 0 end
  parked.want = args.want
  change_lane(job, parked, lane_for(job, parked.shuns))
  return call('PUBLISH', room_key(parked.room), '')
end

function ops.fetch_parked()
  local job = load(args.run)
  return job and is_in_room(job) and {snapshot(job), call('GET', message_key(job.run))} or false
end

-- For a worker that keeps spare copies: how many of its parkings Redis remembers, and a page of those that have left.
-- They are dropped here only once the worker says that it has `heard` of them.
function ops.check_parked()
  local unparked = unparked_key(args.parker)
  if #args.heard > 0 then call('SREM', unparked, unpack(args.heard)) end
  call('EXPIRE', mark_key(args.parker), KEPT_MARK)
  return {tonumber(call('GET', mark_key(args.parker)) or 0), call('SRANDMEMBER', unparked, ROOM_PAGE)}
end

-- Give the settlers a page of each lane to send back. Returns how many.
local function clear_room(room, from, to)
  local count = 0
  for _, lane in ipairs(call('HKEYS', room_key(room))) do
    local key = lane_key(room, lane)
    for _, run in ipairs(call('ZRANGEBYSCORE', key, from, to, 'LIMIT', 0, ROOM_PAGE)) do
      local job = load(run)
      if job and is_in_room(job) then turn_out(job) else call('ZREM', key, run) end
      count = count + 1
    end
    if call('EXISTS', key) == 0 then call('HDEL', room_key(room), lane) end
  end
  return count
end

-- A worker is stopping, and may have been the room's last.
function ops.clear_room()
  if listeners(room_key(args.room)) > 0 then return 0 end
  return clear_room(args.room, args.keeps_due and '(' .. exact(now) or '-inf', '+inf')
end

-- Part of each sweep. It goes by rooms and not by jobs, so that it costs the same however many wait.
function rooms.review()
  for _, room in ipairs(call('ZRANGEBYSCORE', ROOMS, '-inf', exact(now), 'LIMIT', 0, 10)) do
    local is_empty, has_more = call('EXISTS', room_key(room)) == 0, false
    if is_empty or listeners(room_key(room)) > 0 then
      call('HDEL', UNATTENDED_SINCE, room)
    elseif lasting(UNATTENDED_SINCE, room) >= UNATTENDED then
      has_more = clear_room(room, '-inf', exact(now)) >= ROOM_PAGE
    end
    if is_empty then call('ZREM', ROOMS, room) else call('ZADD', ROOMS, exact(now + (has_more and 0 or 15)), room) end
  end
end

-- A settler has found a parked job's step due. True if the job stays, since it has not been turned out.
local function stays_parked(job)
  local parked = parking(job)
  if not parked then return false end
  if is_in_room(job) then
    look_again(job, math.max(FOR_RELEASE_1, now - (parked.ahead or parked.place)))
    return true
  end
  -- The message goes back as it came, so the record has to be as it was before that.
  local seen = {}
  for _, key in ipairs(cjson.decode(job.deliveries)) do
    if key ~= job.delivery then seen[#seen + 1] = key end
  end
  if #seen > 0 then set(job, {deliveries = cjson.encode(seen)}) else set(job, {deliveries = '[]'}) end
  clear(job, 'delivery')
  set(job, {expects = parked.key})
  return false
end
