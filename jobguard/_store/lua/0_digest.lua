-- What usage and ranking need of a run. They read up to all the runs, and a record is slow to read: it is a large hash,
-- and its evidence has to be searched. So an attempt gets a *summary* as it ends, and a run a *digest*, which is a key
-- of its own so that one command reads hundreds. Its last *values* are filed under its tags. These only save time: for a
-- run that lacks them, apart/read_digests.lua goes to the record.

-- A JSON array, laid out as `_Attempt` in usage.py. What is unknown is false.
local function summary_of(attempt, evidence, beat, is_lost)
  -- Evidence is mostly output and curves. A quote in the output is escaped, so it can't pass for a key.
  local function value(name, pattern)
    local _, last = string.find(evidence, '"' .. name .. '":', 1, true)
    return last and string.match(evidence, pattern or '^ ?(%d+)', last + 1) or ''
  end
  local function size(name) return tonumber(value(name)) or false end

  local reason, ended = type(attempt.reason) == 'string' and attempt.reason, attempt.ended_at or false
  -- A lost worker may have been dead for days before the loss is found.
  local seen = ended and (is_lost or reason == 'worker-lost') and beat and math.min(ended, math.max(attempt.started_at, beat))
  local _, gpus = string.gsub(value('gpu_memory', '^ ?{([^}]+)}'), '":', '')
  local gpu_peak, gpu_limit = gpus > 0 and size('peak_gpu_memory'), gpus > 0 and size('gpu_memory_limit')
  if type(attempt.gpus) == 'table' and #attempt.gpus > 0 then gpus = #attempt.gpus * (attempt.gpu_share or 1) end
  return cjson.encode({
    attempt.state, reason, attempt.started_at, ended, seen or ended, gpus,
    size('peak_memory'), size('memory_limit'), gpu_peak, gpu_limit, attempt.host or '',
  })
end

local KEPT_ATTEMPTS = 20  -- and the first

-- A JSON array, laid out as `_Run` in usage.py, and how many bytes of evidence were searched for it. It is nil for a run
-- that has expired, or is only a cancel of an unknown id.
local function usage_of(key)
  local name, tags, created, ended, count, resumed_after, beat = unpack(
    redis.call('HMGET', key, 'name', 'tags', 'created', 'ended', 'attempts', 'resumed_after', 'beat'))
  if not name then return nil end
  local resumes, attempts, searched, number = {}, {}, 0, 1
  for _, change in ipairs(resumed_after and cjson.decode(redis.call('HGET', key, 'changes') or '[]') or {}) do
    if change.kind == 'resume' then resumes[#resumes + 1] = change.at end
  end
  count = tonumber(count)
  while number <= count do
    local summary, saved = unpack(redis.call('HMGET', key, 'summary:' .. number, 'saved:' .. number))
    if not summary then  -- it is running, or release 1 has ended it
      local attempt, evidence = unpack(redis.call('HMGET', key, 'attempt:' .. number, 'evidence:' .. number))
      summary = attempt and summary_of(cjson.decode(attempt), evidence or '', number == count and tonumber(beat))
      searched = searched + #(evidence or '')
    end
    if summary then attempts[#attempts + 1] = '[' .. number .. ',' .. (saved or 0) .. ',' .. summary .. ']' end
    number = math.max(number + 1, count - KEPT_ATTEMPTS + 1)
  end
  return '[' .. table.concat({
    cjson.encode(name), tags or '[]', created, ended or 'false', count, resumed_after and cjson.encode(resumes) or 'null',
    '[' .. table.concat(attempts, ',') .. ']',
  }, ',') .. ']', searched
end

-- An attempt that has yet to report has the report of the one before, as in `explain.reported_text`.
local function latest_report(key)
  local count, first = unpack(redis.call('HMGET', key, 'attempts', 'progress:1'))
  for number = tonumber(count) or 0, math.max(2, (tonumber(count) or 0) - KEPT_ATTEMPTS), -1 do
    local report = redis.call('HGET', key, 'progress:' .. number)
    if report then return report end
  end
  return first or 'null'
end

-- A hash for each tag and name has the value by run. A job with many of both has only some of them filed.
-- With `undo` they are taken out again, for a run that turns out not to have ended.
local function file_values(prefix, job, undo)
  local is_read, report = pcall(cjson.decode, latest_report(prefix .. 'run:' .. job.run))
  if not is_read or type(report) ~= 'table' or type(report.info) ~= 'table' then return end
  if report.info.step == nil then report.info.step = report.step end
  local room = 32
  for _, tag in ipairs(cjson.decode(job.tags)) do
    for name, value in pairs(report.info) do
      if room > 0 and type(value) == 'number' and value - value == 0 and #name <= 64 then  -- so it is finite
        local key = prefix .. 'values:' .. #tag .. ':' .. tag .. name
        for _, run in ipairs(redis.call('HRANDFIELD', key, 2)) do
          if redis.call('EXISTS', prefix .. 'run:' .. run) == 0 then redis.call('HDEL', key, run) end
        end
        if undo then redis.call('HDEL', key, job.run) else redis.call('HSET', key, job.run, string.format('%.17g', value)) end
        redis.call('EXPIRE', key, job.ttl)
        room = room - 1
      end
    end
  end
end
