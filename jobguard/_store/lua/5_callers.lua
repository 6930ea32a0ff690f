-- What an application does: enqueue, read and cancel.

local function snapshot(job, confirming)
  if not job then return false end
  return {job.run, exact(now), confirming and 1 or 0, whole(job)}
end

-- It fails only if the server can't run any transition, and so tells that from a fault of one job's.
function ops.check()
  call('ZCARD', LEASES)
  call('SCARD', SCOPES)
  call('HLEN', STATS)
  call('XLEN', ENDINGS)
  return call('ZCARD', EXPIRIES) + call('PUBSUB', 'NUMSUB', owner_channel(''))[2]
end

function ops.read()
  local job = args.id and find(args.id) or load(args.run)
  if job and args.review then return snapshot(reviewed(job)) end
  return snapshot(job)
end

-- What a bulk cancel of the job that sends this one means for it. If the cancel came too late, this is the next step,
-- and gets the cancel instead. Otherwise it is an errback, which that cancel is to spare: its batch is returned.
local function after_bulk_cancel()
  local sender = load(args.sender)
  local cancel = sender and sender.cancel and cjson.decode(sender.cancel)
  if not (cancel and cancel.batch) then return end
  if (decision(sender) or {ending = sender}).ending.state ~= 'succeeded' then return nil, cancel.batch end
  if cancel.group_id and cancel.group_id == args.job.group_id then return cancel end
  for _, tag in ipairs(args.job.tags or {}) do
    if tag == cancel.tag then return cancel end
  end
end

-- The request that `cancel_by_name` has left for this very message.
local function cancel_left()
  local cancel = args.job.sent and call('GETDEL', PREFIX .. 'cancel:' .. args.job.sent)
  return cancel and cjson.decode(cancel) or nil
end

local function group_cancel_key(group_id) return PREFIX .. 'group-cancel:' .. group_id end

-- A group's id may be used again, so of the sendings that are still to come a cancel is for the first at most. That is
-- told from later ones by the execution of the task that sends it, which goes into `parent`.
function ops.keep_group_cancel()
  local key = group_cancel_key(args.group_id)
  args.cancel.at = now
  call('HSET', key, 'cancel', cjson.encode(args.cancel))
  if call('EXISTS', members_key(args.group_id)) == 1 then call('HSETNX', key, 'parent', '') else call('HDEL', key, 'parent') end
  return call('EXPIRE', key, args.ttl)
end

-- Nothing tells when a message that its sender has not announced was sent, so it is taken to be older than the cancel.
-- But the next step of a member that has been resumed since is meant to run.
local function cancel_of_group()
  local key = args.job.group_id and group_cancel_key(args.job.group_id)
  local cancel = key and call('HGET', key, 'cancel')
  if not cancel then return nil end
  cancel = cjson.decode(cancel)
  local before = args.job.parent_id and find(args.job.parent_id)
  if before and before.resumed_after and tonumber(before.created) > cancel.at then return nil end
  call('HSETNX', key, 'parent', args.parent or '')
  return (args.job.is_unannounced or call('HGET', key, 'parent') == args.parent) and cancel or nil
end

function ops.enqueued()
  local job = find(args.job.id)
  -- The queue shows the last run as ended already, though its hooks still run. This one's record opens as that ends.
  local decided = job and decision(job)
  if decided and decided.standing.state ~= 'queued' and not has_seen(job, args.delivery) then
    return set(job, {resent = job.resent or ARGV[2]})
  end
  args.cancel, args.spared = after_bulk_cancel()
  args.cancel = args.cancel or cancel_of_group()
  if job and LIVE[job.state] then
    if args.spared then set(job, {spared = args.spared}) end
    if args.job.group_id then describe(job, {job = {group_id = args.job.group_id}}) end
    if args.expires_in and parking(job) and parking(job).key == args.delivery then  -- a worker was quicker
      call('ZADD', EXPIRIES, exact(now + args.expires_in), job.run)
    end
    if args.cancel and has_seen(job, args.delivery) then ops.cancel() end  -- a worker has taken it already
    return 0
  end
  if job and awaits(job, args.delivery) then return set(job, {expects = args.delivery}) end
  if job and has_seen(job, args.delivery) and not args.fresh then return 0 end  -- a worker was quicker
  args.cancel = args.cancel or cancel_left()
  open_sent(job, args)
  return 1
end

-- A tagged task was sent by a process that can't tell whether it is guarded, so it gets no record yet.
function ops.sent_by_name()
  local job = find(args.job.id)
  if job and call('HGET', run_key(job.run), 'sent') == args.job.sent then return 0 end  -- a worker was quicker
  for _, tag in ipairs(args.job.tags) do
    local key = PREFIX .. 'by-name:' .. tag
    call('ZREMRANGEBYSCORE', key, '-inf', exact(now - args.ttl))
    call('ZADD', key, exact(now), args.job.sent)
    call('EXPIRE', key, args.ttl)
  end
  return 1
end

-- The task may be a plain one, of which no record could be true. So the request waits apart, for a guarded message.
-- Returns 0 if that has come meanwhile.
function ops.cancel_by_name()
  if call('ZREM', PREFIX .. 'by-name:' .. args.tag, args.sent) == 0 then return 0 end
  args.cancel.at = now
  call('SET', PREFIX .. 'cancel:' .. args.sent, cjson.encode(args.cancel), 'EX', KEPT_FORBIDDING)
  return 1
end

local function request_cancel(job, cancel)
  cancel.at = cancel.at or now
  set(job, {cancel = cjson.encode(cancel)})
  if not job.cause then
    local cause = {state = 'killed-by-user', reason = cancel.via, message = cancel.text}
    set(job, {cause = cjson.encode(cause)})
    move(job, 'stopping', cancel.via, cancel.text .. ' Waiting for the job to stop.')
  end
end

function ops.cancel()
  local job, cancel = find(args.job.id), args.cancel
  if job and args.supersedes == job.run then job = open(job, 'queued', '') end
  if not job then
    if args.only_known then return false end
    job = open(nil, 'queued', '')
  end
  job = reviewed(job)
  if cancel.batch and job.spared == cancel.batch then return snapshot(job) end
  if job.resent and decision(job) then  -- it is too late for this run, and so it is meant for the next
    local resent = cjson.decode(job.resent)
    cancel.at = now
    resent.cancel, resent.queue_holds_it = resent.cancel or cancel, args.queue_holds_it
    set(job, {resent = cjson.encode(resent)})
    return snapshot(job)
  end
  if job.phase == 'running' and args.only_waiting then return snapshot(job) end

  if job.phase == 'running' or job.state == 'stopping' or job.state == 'queued' and args.just_taken then
    if job.cancel then
      -- The first request stands. A later one can only shorten the wait, or send another signal.
      local first = cjson.decode(job.cancel)
      if cancel.grace and (not first.grace or cancel.grace < first.grace) then first.grace = cancel.grace end
      first.signal = cancel.signal or first.signal
      cancel = first
    end
    request_cancel(job, cancel)
    if job.owner then call('PUBLISH', owner_channel(job.owner), job.run .. job.cancel) end
  elseif job.state == 'queued' then
    cancel.at = now
    set(job, {cancel = cjson.encode(cancel)})
    local outcome = job.attempts > 0 and ' It was not run again.' or ' The job never started.'
    if not job.name then
      outcome = ' The id was unknown. The request is kept, so a guarded job with this id will never start.'
    end
    local is_unsent_retry = job.retry_at and job.todo and not (job.todo == 'publish' and job.ticket)
    if job.phase ~= 'claimed' and not is_unsent_retry and not is_in_room(job) then
      -- A resume doesn't wait for a message that a settler has sent, or may be sending just now.
      set(job, {forbids = (job.retry_at or job.todo == 'publish') and 'perhaps' or 1})
    end
    if job.phase == 'claimed' then let_go(job) end
    -- Its message may still be with the queue, and has to be turned away when it comes.
    if not job.delivery or args.queue_holds_it then set(job, {awaiting = 1}) end
    if args.queue_holds_it then clear(job, 'expects') end  -- RQ gives a job a new key as it reaches its queue
    conclude(job, 'killed-by-user', cancel.via, cancel.text .. outcome)
  end
  return snapshot(job)
end

-- The queue no longer holds the ended job, nor a retry of it, so a later delivery of its id is a deliberate new run.
function ops.withdrawn()
  local job = load(args.run)
  if not job then return 0 end
  see(job, args.delivery)
  if args.held then set(job, {held = args.held}) end
  if job.policy and args.queue_retries then
    local policy = cjson.decode(job.policy)
    policy.queue_retries = args.queue_retries
    set(job, {policy = cjson.encode(policy)})
  end
  clear(job, 'awaiting')
  stop_forbidding(job)
  return 1
end

-- The queue has cancelled `args.delivery` by itself, and the id may have been sent again since. So no message is awaited
-- even for a moment, and a record that is no longer as it `was` before the caller looked at the queue is left alone.
function ops.cancelled_by_queue()
  local job, was = find(args.job.id), args.was or {}
  if job and (job.run ~= was.run or job.delivery ~= was.delivery or job.attempts ~= was.attempts) then
    return snapshot(job)
  end
  args.run = ops.cancel()[1]
  ops.withdrawn()
  return snapshot(load(args.run))
end

-- With `args.attempt`, it is dropped if a later one has begun.
function ops.remark()
  local job = load(args.run)
  if job and (args.attempt or job.attempts) == job.attempts then remark(job, args.remarks) end
  return 1
end

-- The running attempt has sent its own retry, which the broker may drop after `args.seconds`.
function ops.retry_expires()
  local job = load(args.run)
  if job and job.attempts == args.attempt and LIVE[job.state] and job.phase ~= 'claimed' then
    call('ZADD', EXPIRIES, exact(now + args.seconds), job.run)
    set(job, {expects = args.delivery})  -- so that no other send of the id is turned away in its place
  end
  return 1
end

-- The queue is about to be given the job again, and may drop it unstarted after `args.seconds`. That ends nothing here:
-- it only lets a reader that finds the job gone tell an expiry from a deletion.
function ops.may_expire()
  local job = load(args.run)
  if job then set(job, {may_expire = cjson.encode({attempt = job.attempts, at = now + args.seconds})}) end
  return 1
end

function ops.warn()
  local job = load(args.run)
  if job then warn(job, args.text) end
  return 1
end
