-- What a user changes of a job that has been sent: its limits while it lives, and resuming it once it has ended.

-- `args.attempts` is the attempt for whose host the caller has checked the limits.
function ops.set_limits()
  local job = load(args.run)
  if not job then return {'unknown', false} end
  local decided = decision(job)
  if not LIVE[job.state] or decided and decided.standing.state ~= 'queued' then return {'ended', snapshot(job)} end
  if job.attempts ~= args.attempts then return {'moved', snapshot(job)} end
  override(job, args.change)
  if args.change.options.max_runtime or args.change.options.grace then
    -- Other jobs are placed by when this one is sure to have ended, and nobody knows that now.
    local booking, parked = job.booked and booking_at(job.booked, job.token), parking(job)
    if booking then
      booking.ends_by = nil
      save_booking(job.booked, booking)
    end
    if parked and parked.want then
      parked.want.longest = nil
      set(job, {parked = cjson.encode(parked)})
    end
  end
  if job.phase == 'running' then
    call('PUBLISH', owner_channel(job.owner), job.run .. job.overrides_at .. ' ' .. job.overrides)
  end
  return {'go', snapshot(job)}
end

-- Whether a worker or a settler is writing the job's ending to its queue, or is about to. That would undo a resume.
local function is_being_written(job)
  if job.token then return true end
  if job.todo ~= 'write' then return false end
  local due = tonumber(call('ZSCORE', todo_key(job.scope), job.run) or 0)
  return job.ticket and due > now or args.is_patient and listeners(todo_key(job.scope)) > 0
end

local function inherit(job, earlier)
  local whole_fields = {remembered = true, overrides = true, overrides_at = true, changes = true, policy = true, shuns = true}
  whole_fields.history, whole_fields.has_logs = true, true
  local numbered = {attempt = true, progress = true, evidence = true, log = true, saved = true, summary = true}
  local flat = call('HGETALL', run_key(earlier.run))
  for i = 1, #flat, 2 do
    if whole_fields[flat[i]] or numbered[string.match(flat[i], '^(%a+):') or ''] then set(job, {[flat[i]] = flat[i + 1]}) end
  end
  set(job, {attempts = earlier.attempts, resumed_after = earlier.attempts})
end

-- Open a new run of a job that has ended badly. `args.was` is the run that the caller has seen end.
--
-- With `args.ticket` the queue has the job itself, and the caller is lent the step that sends it. Otherwise a settler
-- sends the message that was kept, or else that message is still with the broker, and is now let in when it comes.
function ops.resume()
  local earlier = find(args.job.id)
  if not earlier then return {'unknown', false} end
  if earlier.run == args.run then return {'go', snapshot(earlier)} end  -- the first answer was lost
  earlier = reviewed(earlier)
  if earlier.run ~= args.was then return {'moved', snapshot(earlier)} end
  if is_being_written(earlier) then return {'busy', snapshot(earlier)} end
  local message = call('GET', message_key(earlier.run)) or call('GET', resumable_key(earlier.run))
  -- A retry that the job has sent itself may have other arguments, so it is waited for. RabbitMQ drops what expires.
  local is_with_broker = earlier.awaiting or earlier.forbids == '1'
  local reason, realm = unpack(call('HMGET', run_key(earlier.run), 'reason', 'realm'))
  if reason == 'expired' and string.find(realm or '', '@amqp', 1, true) then is_with_broker = false end
  if earlier.forbids == '1' and not earlier.awaiting then message = nil end
  if not (args.ticket or message or is_with_broker) then return {'gone', snapshot(earlier)} end

  if earlier.todo == 'write' then after_write(earlier) end  -- which leaves its `on_end` to be called
  call('DEL', resumable_key(earlier.run))
  local job = open(earlier, 'queued', args.text)
  inherit(job, earlier)
  describe(job, {job = {group_id = earlier.member_of}})
  override(job, args.change)
  if args.ticket then
    see(job, args.delivery)
    set(job, {retry_at = exact(now)})
    offer(job, 'publish', now + args.loan)
    set(job, {ticket = args.ticket})
  elseif message then
    see(job, earlier.delivery or earlier.run)
    keep_message(job, message)
    set(job, {retry_at = exact(now)})
    offer(job, 'write')
  else
    -- The message may name any of the runs that have waited for it, as the attempt that it follows.
    set(job, {deliveries = earlier.deliveries or '[]', expects = earlier.expects})
    set(job, {continues = earlier.run .. string.sub(earlier.continues or '', 1, 50 * #earlier.run)})
    set(job, {message = args.text .. ' It waits for the message that was in its queue then.'})
    offer(job, 'write')
  end
  return {'go', snapshot(job)}
end

-- Give the record to whoever listens for the job, for one of its tags, or for all. An ACL may refuse the channels.
local function announce(job)
  local channels = {args.events, args.events .. ':job:' .. job.id}
  if job.ended then channels[3] = args.events .. ':end:' .. job.id end
  for _, tag in ipairs(job.tags and cjson.decode(job.tags) or {}) do channels[#channels + 1] = args.events .. ':tag:' .. tag end
  local counts, text = redis.pcall('PUBSUB', 'NUMSUB', unpack(channels))
  for i = 1, #counts, 2 do
    if counts[i + 1] > 0 then
      text = text or job.run .. '\255' .. exact(now) .. '\255' .. whole(job)
      redis.pcall('PUBLISH', counts[i], text)
    end
  end
end

-- Every script ends with a call of this.
local function run_transition(op)
  local answer = op()
  for _, run in ipairs(changed) do announce(changed[run]) end
  return answer
end
