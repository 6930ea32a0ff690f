-- What follows an ending, each step at least once: 'write' it to the queue's own record, then 'publish'
-- the retry or run the 'hook'. A step is lent out with a ticket, and offered again if it isn't reported.

local function after_write(job)
  call('DEL', result_key(job.run))
  withdraw_offer(job)
  if job.state == 'queued' then
    if job.retry_at then offer(job, 'publish', tonumber(job.retry_at)) end
    return
  end
  retire_message(job)
  local wanted = not job.policy or cjson.decode(job.policy).hook ~= false
  if wanted and (not job.hook or cjson.decode(job.hook).status == 'pending') then
    if job.policy and not job.hook then set(job, {hook = cjson.encode({status = 'pending', tries = 0})}) end
    offer(job, 'hook')
  end
end

-- The lease's holder has written the queue's record.
function ops.written()
  local job = load(args.run)
  if not job or job.token ~= args.token or job.phase ~= 'closing' then return left_to_settle(job) end
  let_go(job)
  if job.todo == 'hook' then
    retire_message(job)  -- a settler had the ending before its message came
  elseif job.state ~= args.state then
    offer(job, 'write')  -- it wrote "retrying", and a cancel has come since
  else
    after_write(job)
  end
  return left_to_settle(job)
end

-- The queue has disposed of a job that no attempt ran: under the claim `token`, or with no lease at all.
-- With no ending, the queue is to deliver it again. `written` says that its own record is up to date.
function ops.abandon()
  local job = find(args.id)
  if job and LIVE[job.state] and job.token == args.token and (not job.token or job.phase == 'claimed') then
    let_go(job)
    if args.delivery then see(job, args.delivery) end
    local follows = args.ending and args.ending.state == 'aborted' and args.token and by_policy(job, args.ending)
    if follows and follows.delay then
      if follows.rerun == 'retry' then spend_retry(job, 'aborted') end
      offer(job, 'publish', now + follows.delay)
    elseif args.ending then
      conclude(job, args.ending.state, args.ending.reason, args.ending.message)
      if args.written then after_write(job) end
    end
  end
  return snapshot(job)
end

local function lend(job)
  set(job, {ticket = args.ticket})
  local message, result = call('GET', message_key(job.run)), call('GET', result_key(job.run))
  -- The settler can't renew the loan until it has read these, which takes a while on a slow link.
  local reading = (#(message or '') + #(result or '')) / 100000
  call('ZADD', todo_key(job.scope), exact(now + args.loan + reading), job.run)
  return {snapshot(job), is_current(job) and 1 or 0, message, result}
end

-- Applications on different brokers may have a task of the same name. Release 1 stores no realm.
local function is_ours(run)
  local realm, queue = unpack(call('HMGET', run_key(run), 'realm', 'queue'))
  if not realm then return true end
  local source = (string.match(realm, '@(.*)') or '') .. ' ' .. (queue or '')
  for _, ours in ipairs(args.realms) do
    if ours == realm or ours == source then return true end
  end
  return false
end

local function due_runs(key)
  local runs, offset, page = {}, 0
  repeat
    page = call('ZRANGEBYSCORE', key, '-inf', exact(now), 'LIMIT', offset, 50)
    offset = offset + #page
    for _, run in ipairs(page) do
      if is_ours(run) then runs[#runs + 1] = run end
    end
  until #runs > 0 or #page < 50
  return runs
end

function ops.borrow()
  for _, scope in ipairs(args.scopes) do
    local key = todo_key(scope)
    for _, run in ipairs(args.only and {args.only} or due_runs(key)) do
      local job, due = load(run), call('ZSCORE', key, run)
      if not job or not job.todo then
        call('ZREM', key, run)
      elseif job.todo == 'hook' and args.no_hooks then
        call('ZADD', key, exact(now + 0.5), run)  -- out of the way of the steps behind it
      elseif due and tonumber(due) <= now and not stays_parked(job) then
        return lend(job)
      end
    end
  end
  return false
end

-- Report on a borrowed step. With `again_in` it stays open, and is offered again after that many seconds.
function ops.report()
  local job = load(args.run)
  if not job then return args.renews and 1 or 0 end  -- a step that Redis has forgotten can go to nobody else
  local is_outdated = job.ticket == outdated(args.ticket)
  local is_lent = job.ticket == args.ticket or is_outdated
  -- A settler that was paused may tell of a failed try when another's has succeeded since.
  if args.hook and (is_lent or args.hook.status == 'done') then set(job, {hook = cjson.encode(args.hook)}) end
  if not is_lent then return 0 end
  if job.todo == 'write' and not args.renews then clear(job, 'ticket') end  -- so no later write waits for this one
  if is_outdated and not args.renews then
    offer(job, 'write')
  elseif args.again_in then
    call('ZADD', todo_key(job.scope), exact(now + args.again_in), job.run)
  elseif job.todo == 'write' then
    after_write(job)
  else
    -- The broker has a parked job's message again. With two, a cancel would call its errbacks twice.
    if parking(job) then call('DEL', message_key(job.run)) end
    withdraw_offer(job)
  end
  if args.renews and job.todo == 'write' and not is_current(job) then return 0 end  -- the queue's record is another run's
  return 1
end
