-- A host's ledger: who has been given its GPUs and RAM. Workers choose the places, and these scripts only see to it that
-- nothing is given past its whole.
--
-- A booking is made with the lease, under its token, and goes as that is let go. It outlasts the lease while its
-- processes may: if one was kept for the next job, or if the worker is only frozen. Its holder then has to end it.

local WHOLE = 1000
local LAPSE = 7  -- seconds for which a booking outlasts its holder's connection
local KEPT_PLACES, JUST_FREED = 32, 4

local function ledger_key(host) return PREFIX .. 'ledger:' .. host end

local function save_booking(host, booking)
  call('HSET', ledger_key(host), booking.token, cjson.encode(booking))
  call('EXPIRE', ledger_key(host), args.ttl)
end

local function booking_at(host, token)
  local text = call('HGET', ledger_key(host), token or '')
  return text and cjson.decode(text) or nil
end

local function end_booking(host, booking)
  if not booking then return end
  call('HDEL', ledger_key(host), booking.token)
  for _, gpu in ipairs(booking.suspect and booking.spot.gpus or {}) do gpu.foreign = WHOLE end
  -- A reading of NVML that is a moment old still shows its memory, which must not pass for a stranger's.
  local freed = {{at = now, spot = booking.spot}}
  for _, one in ipairs(cjson.decode(call('HGET', host_key(host), 'freed') or '[]')) do
    if now - one.at < JUST_FREED and #freed < 64 then freed[#freed + 1] = one end
  end
  call('HSET', host_key(host), 'freed', cjson.encode(freed))
  call('PUBLISH', host_key(host), '')
end

function hosts.unbook(job)
  end_booking(job.booked, booking_at(job.booked, job.token))
  clear(job, 'booked')
end

-- The job has run out of GPU memory, so its booking may have hidden a stranger. Once the booking has ended, none of
-- the devices' use is put down to the job, and the next one waits for a reading that shows them free.
function hosts.suspect_stranger(job)
  local booking = job.booked and booking_at(job.booked, job.token)
  if not booking then return end
  booking.suspect = true
  save_booking(job.booked, booking)
end

-- Have the booking outlast the lease.
function hosts.leave_booked(job, kept)
  local booking = job.booked and booking_at(job.booked, job.token)
  if not booking then return end
  booking.owner, booking.seen, booking.kept, booking.frozen = job.owner, now, kept, not kept or nil
  save_booking(job.booked, booking)
  if kept then call('PUBLISH', host_key(job.booked), '') end
  clear(job, 'booked')
end

-- A `frozen` holder is connected but doesn't vouch, so `seen` says nothing of when it dies. Its processes outlive it,
-- and the lapse counts from when its connection is first missed.
local function still_stands(host, state, booking)
  local function is_connected() return listeners(owner_channel(booking.owner)) > 0 end
  if booking.frozen then
    if not is_connected() then
      booking.frozen, booking.seen = nil, now
      save_booking(host, booking)
    end
    return true
  end
  if now - booking.seen < LAPSE or now < tonumber(state.opens_at or 0) then return true end
  if call('HGET', run_key(booking.run), 'token') == booking.token then return true end
  if not is_connected() then return false end
  booking.frozen = true
  save_booking(host, booking)
  return true
end

local function bookings_of(host, state)
  local live = {}
  for _, text in ipairs(call('HVALS', ledger_key(host))) do
    local booking = cjson.decode(text)
    if still_stands(host, state, booking) then live[#live + 1] = booking else end_booking(host, booking) end
  end
  return live
end

-- For a caller that is not of the host, and so neither doubts its ledger nor clears it.
function ops.booked_jobs()
  local state, ids = host_state(args.host), {}
  for _, text in ipairs(call('HVALS', ledger_key(args.host))) do
    local booking = cjson.decode(text)
    if still_stands(args.host, state, booking) then ids[#ids + 1] = booking.job_id end
  end
  return ids
end

-- As `Gpu.is_same` in Python.
local function share_of(spot, gpu)
  for _, own in ipairs(spot.gpus) do
    if own.uuid and gpu.uuid then
      if own.uuid == gpu.uuid then return spot.share end
    elseif own.number == gpu.number then
      return spot.share
    end
  end
  return 0
end

-- Those of the bookings that `counts` and that are on a device, or in RAM, of which there is too little for the spot.
local function in_the_way(spot, bookings, counts)
  local found = {}
  local function check(wanted, whole, part_of)
    local holders = {}
    for _, booking in ipairs(bookings) do
      local part = booking.token ~= args.token and counts(booking) and part_of(booking.spot) or 0
      if part > 0 then wanted, holders[#holders + 1] = wanted + part, booking end
    end
    for _, holder in ipairs(wanted > whole and holders or {}) do found[#found + 1] = holder end
  end
  for _, gpu in ipairs(spot.gpus) do check(spot.share, WHOLE, function(other) return share_of(other, gpu) end) end
  if spot.memory > 0 then check(spot.memory, args.lodging.host_memory, function(other) return other.memory end) end
  return found
end

local function is_not_kept(booking) return not booking.kept end

local function new_booking(run, id)
  return {token = args.token, run = run, job_id = id, owner = args.owner, seen = now, worker = args.worker,
    spot = args.lodging.spot, size = args.lodging.needs.gpu_memory}
end

local function has_room(state)
  return now >= tonumber(state.opens_at) and #in_the_way(args.lodging.spot, bookings_of(args.host, state), is_not_kept) == 0
end

local function book(job, state, place)
  save_booking(args.host, new_booking(job.run, job.id))
  set(job, {booked = args.host})
  local places = cjson.decode(state.places or '[]')
  places[#places + 1] = place
  if #places > KEPT_PLACES then table.remove(places, 1) end
  call('HSET', host_key(args.host), 'places', cjson.encode(places))
end

-- A job reserves one host at most, for as long as some worker there renews that. The job's record says which.
local function reserving(run)
  local text, state, token = unpack(call('HMGET', run_key(run), 'reserves', 'state', 'token'))
  local reserves = text and state == 'queued' and not token and cjson.decode(text)
  return reserves and now < reserves.lapses and reserves or nil
end

function ops.reserve()
  local job, wanted = load(args.reservation.run), args.reservation
  if not job then return 0 end
  local before = reserving(job.run)
  wanted.job_id, wanted.place = job.id, args.place
  set(job, {reserves = cjson.encode({host = args.host, shortfall = wanted.shortfall, lapses = now + 20})})
  call('HSET', host_key(args.host), 'reserved', cjson.encode(wanted))
  if before and before.host ~= args.host then call('PUBLISH', host_key(before.host), '') end
  return 1
end

local function reservation_on(host, state)
  local reservation = state.reserved and cjson.decode(state.reserved)
  local reserves = reservation and reserving(reservation.run)
  return reserves and reserves.host == host and reservation or nil
end

local function ledger_of(host)
  local state = host_with_ledger(host)
  local freed = {}
  for _, one in ipairs(cjson.decode(state.freed or '[]')) do
    if now - one.at < JUST_FREED then freed[#freed + 1] = one end
  end
  return {
    now = exact(now), bookings = bookings_of(host, state), opens_at = state.opens_at, admits = admits(host, state),
    drain = state.drain, cordon = state.cordon, reservation = reservation_on(host, state),
    places = cjson.decode(state.places or '[]'), freed = freed,
  }
end

function ops.report_worker()
  args.was_lost = not note_worker() and args.has_reported
  return cjson.encode(ledger_of(args.host))
end

local function same_devices(one, other)
  for _, gpu in ipairs(one.gpus) do
    if share_of(other, gpu) == 0 then return false end
  end
  return #one.gpus == #other.gpus and one.share == other.share and one.memory == other.memory
end

-- Whether moving the job to `spot` would take GPUs that are reserved. Those that it has were chosen with that in mind.
local function takes_reserved(mine, spot, bookings, state)
  local reservation, gained = reservation_on(args.host, state), {gpus = {}, share = spot.share, memory = 0}
  if not reservation then return false end
  for _, gpu in ipairs(spot.gpus) do
    if share_of(mine.spot, gpu) == 0 and share_of(reservation.spot, gpu) > 0 then gained.gpus[#gained.gpus + 1] = gpu end
  end
  return #in_the_way(gained, {reservation, unpack(bookings)}, is_not_kept) > 0
end

-- Give the job the devices of the process that its slot has kept. The pool picks the slot only after the claim, so
-- another job of the same worker may have been given them, and that one takes ours in exchange.
local function take_over_kept(mine, kept, bookings, state)
  if not kept or kept.yields or takes_reserved(mine, kept.spot, bookings, state) then return false end
  local others = in_the_way(kept.spot, bookings, is_not_kept)
  local other = #others > 0 and others[1]
  for _, one in ipairs(others) do
    if one ~= other then return false end
  end
  if other then
    if other.started or other.worker ~= mine.worker or not same_devices(other.spot, kept.spot) then return false end
    if mine.spot.share ~= kept.spot.share or other.size ~= mine.size then return false end
    other.spot = mine.spot
    save_booking(args.host, other)
  end
  call('HDEL', ledger_key(args.host), kept.token)
  -- On the same devices the job keeps its own spot, which says what strangers have of them now.
  if not same_devices(mine.spot, kept.spot) then
    mine.spot = kept.spot
    call('PUBLISH', host_key(args.host), '')
  end
  kept.spot = {gpus = {}, share = 0, memory = 0}
  return true
end

local function ask_to_yield(kept)
  kept.yields = true
  save_booking(args.host, kept)
  call('PUBLISH', owner_channel(kept.owner), kept.token)
end

function ops.evict_kept()
  for _, text in ipairs(call('HVALS', ledger_key(args.host))) do
    local booking = cjson.decode(text)
    if booking.kept and booking.job_id == args.job_id then ask_to_yield(booking) end
  end
  return 1
end

-- The last step before a job's process gets its devices. Until no process is in the way, the caller asks again.
function ops.move_in()
  local job, state = load(args.run), host_with_ledger(args.host)
  if job and job.token ~= args.token then return false end
  local bookings, mine, kept = bookings_of(args.host, state), nil, nil
  for _, booking in ipairs(bookings) do
    if booking.token == args.token then mine = booking elseif booking.token == args.kept then kept = booking end
  end
  local is_new = not mine  -- Redis has lost it, and perhaps others
  mine = mine or new_booking(args.run, args.job_id)
  mine.reuses = mine.reuses or take_over_kept(mine, kept, bookings, state)
  local others = mine.started and {} or in_the_way(mine.spot, bookings, function(one) return one.started end)
  for _, other in ipairs(others) do
    if other.kept then ask_to_yield(other) end
  end
  if not (is_new and now < tonumber(state.opens_at)) then
    mine.started, mine.owner, mine.seen = #others == 0, args.owner, now
    mine.ends_by = args.longest and now + args.longest
    save_booking(args.host, mine)
  end
  if job and mine.started then
    local field, numbers = 'attempt:' .. job.attempts, {}
    local attempt = cjson.decode(call('HGET', run_key(job.run), field))
    for i, gpu in ipairs(mine.spot.gpus) do numbers[i] = gpu.number end
    attempt.gpus = #numbers > 0 and numbers or nil
    attempt.gpu_share = attempt.gpus and mine.spot.share < WHOLE and mine.spot.share / WHOLE or nil
    set(job, {[field] = cjson.encode(attempt), booked = args.host})
  end
  return cjson.encode(mine)
end

-- A process vouches for the bookings of its jobs and of its kept processes, and ends those that it is done with.
-- Returns the tokens of the kept ones that are to go.
function ops.keep_bookings()
  local state, yielding = host_with_ledger(args.host), {}
  for _, token in ipairs(args.ended) do end_booking(args.host, booking_at(args.host, token)) end
  for _, held in ipairs(args.held) do
    local booking = booking_at(args.host, held.token) or held
    booking.owner, booking.seen, booking.started, booking.kept, booking.frozen = args.owner, now, true, held.kept, nil
    save_booking(args.host, booking)
    if held.kept and (booking.yields or state.drain) then yielding[#yielding + 1] = held.token end
  end
  return yielding
end

-- For `jobguard run`, which waits by itself and in no room. Its record ends if it stops asking.
function ops.await_room()
  local job = find(args.job.id)
  if job and job.state == 'queued' then
    set(job, {waiting = args.why or ''})
    clear(job, 'doubted')
    call('ZADD', EXPIRIES, exact(now + args.lost_after), job.run)
  end
  return {job and {job.run, exact(now), 0, whole(job)} or false, cjson.encode(ledger_of(args.host))}
end
