-- Ending an attempt, and a run: what is counted and kept, and whether the job runs again.

local function observe(histogram, buckets, value)
  local bucket = '+Inf'
  for _, bound in ipairs(buckets) do
    if value <= bound then bucket = tostring(bound) break end
  end
  call('HINCRBY', STATS, histogram .. ':' .. bucket, 1)
  call('HINCRBYFLOAT', STATS, histogram .. ':sum', exact(value))
end

-- The attempt's log is no longer a live job's, so it expires, and may be dropped to make room. See apart/append_log.lua.
local function retire_log(job, number, rank)
  local log = job.has_logs and string.match(call('HGET', run_key(job.run), 'log:' .. number) or '', '%S+')
  if not log or call('HEXISTS', PREFIX .. 'logs:sizes', log) == 0 then return end
  call('ZREM', PREFIX .. 'logs:live', log)
  call('ZADD', PREFIX .. 'logs:ended', exact(rank), log)
  call('EXPIRE', PREFIX .. 'log:' .. log, job.ttl)
end

-- It expires no later than the record. Whatever changes an ended run's attempts has to delete it.
local function save_digest(job)
  if job.attempts == 0 then return end  -- such a record is small, and may yet learn its name
  local usage = usage_of(run_key(job.run))
  if usage then call('SET', digest_key(job.run), usage, 'EX', job.ttl) end
  if job.tags then file_values(PREFIX, job) end
end

local function conclude(job, state, reason, message)
  set(job, {ended = exact(now)})
  clear(job, 'retry_at')
  move(job, state, reason, message)
  save_digest(job)
  call('ZREM', EXPIRIES, job.run)
  for number = math.max(1, job.attempts - KEPT_ATTEMPTS), job.attempts do retire_log(job, number, now) end
  if job.attempts > KEPT_ATTEMPTS then retire_log(job, 1, now) end
  call('HINCRBY', STATS, 'ended:' .. state .. ':' .. (reason or ''), 1)
  call('XADD', ENDINGS, 'MAXLEN', '~', KEPT_ENDINGS, '*', 'run', job.run, 'state', state)
  offer(job, 'write')
end

-- Open the record of a message that has been sent. `sent` is the arguments of `enqueued`, and any `cancel` since.
local function open_sent(earlier, sent)
  local job = open(earlier, 'queued', 'Waiting for a worker.', sent)
  set(job, {expects = sent.delivery, spared = sent.spared})
  if sent.fresh then clear(job, 'deliveries') end
  if sent.cancel then
    set(job, {cancel = cjson.encode(sent.cancel), awaiting = 1, forbids = 1})
    if sent.queue_holds_it then clear(job, 'expects') end  -- RQ gives a job a new key as it reaches its queue
    conclude(job, 'killed-by-user', sent.cancel.via, sent.cancel.text .. ' The job never started.')
  elseif sent.expires_in then
    call('ZADD', EXPIRIES, exact(now + sent.expires_in), job.run)
  end
end

-- What follows an ending that no worker is there to decide on. It reads the table that `policy_for` made, and answers
-- as `dispose` would: with a `rerun`, and a `delay` if jobguard is to send the job again.
local function by_policy(job, ending)
  local policy, state = cjson.decode(job.policy or '{}'), ending.state
  if state == 'succeeded' or state == 'killed-by-user' then return {rerun = 'none'} end
  if policy.requeues and ending.reason == 'worker-shutdown' then return {rerun = 'resend', delay = 0, ahead = true} end
  local grown = state == 'oom' and ending.reason ~= 'gpu' and ending.reason ~= 'shared-memory' and policy.grown or nil
  local used = tonumber(call('HGET', run_key(job.run), 'retried:' .. state) or 0)
  if used >= ((policy.retry_on or {})[state] or 0) then
    return {rerun = (policy.queue_retries or 0) > 0 and 'queue' or 'none', grown = grown}
  end
  if policy.delays then
    return {rerun = 'retry', delay = policy.delays[math.min(used + 1, #policy.delays)], grown = grown}
  end
  -- Release 1 stores no table.
  return {rerun = 'retry', delay = math.min(policy.backoff * 2 ^ math.min(used, 20), math.max(policy.backoff, 600))}
end

local function spend_retry(job, state) call('HINCRBY', run_key(job.run), 'retried:' .. state, 1) end

-- How the job stands once its running attempt has this ending. A cancel can come at any moment up to the last, so it
-- is here that it rules out the next attempt.
local function standing_after(job, ending, next)
  if next.rerun == 'none' then return ending end
  local story = 'Attempt ' .. job.attempts .. ' ended as ' .. ending.state .. ': ' .. ending.message
  if not job.cancel then return {state = 'queued', message = 'Waiting to run again. ' .. story} end
  if ending.state == 'failed' or ending.state == 'succeeded' then
    local cancel = cjson.decode(job.cancel)
    return {state = 'killed-by-user', reason = cancel.via, message = cancel.text .. ' It was not run again. ' .. story}
  end
  return {state = ending.state, reason = ending.reason, message = ending.message .. ' A cancel ruled out its retry.'}
end

-- The ending that the running attempt has been given, while its hooks run. Release 1 may have ended that attempt and
-- left the field behind, which is why it names its attempt.
local function decision(job)
  local decided = job.decided and cjson.decode(job.decided)
  return decided and decided.attempt == job.attempts and job.phase == 'running' and decided or nil
end

-- End the running attempt, and with it the job unless `next` has a rerun.
local function end_attempt(job, ending, next, decided)
  local field = 'attempt:' .. job.attempts
  local attempt = cjson.decode(call('HGET', run_key(job.run), field))
  attempt.state, attempt.reason, attempt.message = ending.state, ending.reason, ending.message
  attempt.ended_at = now
  local evidence = call('HGET', run_key(job.run), 'evidence:' .. job.attempts) or ''
  set(job, {['summary:' .. job.attempts] = summary_of(attempt, evidence, tonumber(job.beat), job.is_lost)})
  hosts.note_ending(job, attempt)
  call('HSET', run_key(job.run), field, cjson.encode(attempt))
  observe('duration', DURATION_BUCKETS, math.max(0, now - attempt.started_at))
  local resent = job.resent
  clear(job, 'cause', 'epitaph', 'decided', 'resent')

  local standing = standing_after(job, ending, next)
  if standing.state ~= 'queued' then
    -- A cancel has come since the queue was told to run the job again. Unless that retry names the attempt that it
    -- follows, which those of a job with a lineage don't, it would pass for a deliberate new run.
    if decided and decided.standing.state == 'queued' and cjson.decode(job.policy).lineage then
      set(job, {awaiting = 1})
      clear(job, 'expects')
    end
    conclude(job, standing.state, standing.reason, standing.message)
    return resent and open_sent(job, cjson.decode(resent))
  end
  if next.rerun == 'retry' then spend_retry(job, ending.state) end
  if next.delay then call('ZREM', EXPIRIES, job.run) end  -- that of a retry which the job had sent before it died
  -- A job that has a checkpoint is made for machines that vanish, and finding that out has been a wait already.
  local goes_on = ending.reason == 'worker-lost' and call('HEXISTS', run_key(job.run), 'remembered') == 1
  if next.delay then set(job, {retry_at = exact(now + (goes_on and 0 or next.delay))}) end
  if next.ahead then set(job, {ahead = job.attempts}) end
  if next.grown then grow(job, next.grown) end
  -- A job of no queue is run again only by the process that ran it, which holds no lease in between.
  if not job.scope then call('ZADD', EXPIRIES, exact(now + job.lost_after), job.run) end
  move(job, 'queued', nil, standing.message)
  offer(job, 'write')
end
