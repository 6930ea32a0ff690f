"""The policy alone, with no Redis and no clock: which job starts, and on which devices."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.placing import FirstFit, InOrder, Job, Jobguard, read_trace, replay, seeded_trace
from jobguard._engine.placement import OVERTAKINGS, Choice, choose, fit, with_strangers
from jobguard._model.options import Options
from jobguard._model.placing import WHOLE, Booking, Gpu, Ledger, Machine, Needs, Reservation, Spot, Waiter, Want

GIB = 1 << 30
NOW = 1000.0
ONE, PAIR, FOUR, HALF = Needs(1, WHOLE), Needs(2, WHOLE), Needs(4, WHOLE), Needs(1, 500)


def host(*sizes):
    """With a GPU of each size in GiB, and 64 GiB of RAM."""
    return Machine(tuple(Gpu(number, memory=size and size * GIB) for number, size in enumerate(sizes)), 64 * GIB)


QUAD = host(16, 16, 16, 16)


def on(*numbers, share=WHOLE, memory=0):
    return Spot(tuple(map(Gpu, numbers)), share, memory)


def waiter(run, place, needs, *, longest=None, rank=0, **more):
    return Waiter(run, place, Want(needs, longest, rank), **more)


def ledger(*spots, ends_by=None, overtaken=0, **more):
    """`overtaken` jobs that came after all the waiters have been booked here."""
    bookings = [Booking(spot, "job", ends_by) for spot in spots]
    return Ledger("here", NOW, bookings, recent_places=[NOW] * overtaken, **more)


def started(choice):
    return choice.waiter and choice.waiter.run


@pytest.mark.parametrize(
    ("given_options", "needs"),
    [
        ({}, Needs()),
        ({"needs_gpus": 0}, Needs()),
        ({"needs_gpus": 4}, FOUR),
        ({"needs_gpus": 0.5}, HALF),
        ({"needs_gpus": 1 / 3}, Needs(1, 333)),
        ({"needs_gpus": 2 / 3}, Needs(1, 666)),
        ({"needs_gpu_memory": GIB}, Needs(1, 0, GIB)),
        ({"needs_gpus": 2, "needs_gpu_memory": GIB, "needs_memory": 2 * GIB}, Needs(2, WHOLE, GIB, 2 * GIB)),
        ({"needs_gpus": 0, "needs_gpu_memory": GIB, "needs_memory": GIB}, Needs(memory=GIB)),
    ],
)
def test_options_become_needs(given_options, needs):
    assert Needs.of(Options(**given_options)) == needs


def test_no_share_loses_a_thousandth_to_floating_point_and_equal_parts_fit_one_gpu():
    assert all(Needs.of(Options(needs_gpus=share / WHOLE)).share == share for share in range(1, WHOLE + 1))
    assert all(Needs.of(Options(needs_gpus=1 / parts)).share * parts <= WHOLE for parts in range(1, WHOLE + 1))


def test_a_job_may_run_for_its_limit_and_its_grace():
    assert (Want.of(Options(max_runtime=60, grace=5)).longest, Want.of(Options()).longest) == (65, None)


def test_jobs_of_another_size_length_or_priority_have_another_lane():
    wants = [Want(needs) for needs in (ONE, PAIR, HALF, Needs(1, 250), Needs(1, 0, GIB), Needs(1, 0, 2 * GIB))]
    wants += [Want(Needs(memory=GIB)), Want(Needs(memory=2 * GIB)), Want(ONE, 60), Want(ONE, 3600), Want(ONE, rank=1)]

    assert len({want.lane for want in wants}) == len(wants)


def test_a_sweep_of_a_thousand_sizes_makes_few_lanes():
    for wants in (
        [Want(Needs(1, step)) for step in range(1, 1001)],
        [Want(Needs(memory=step * GIB // 10)) for step in range(1, 1001)],
        [Want(ONE, step * 60) for step in range(1, 1001)],
    ):
        assert len({want.lane for want in wants}) <= 20


FITS = {
    "the first free devices": (PAIR, QUAD, [on(1)], [], (0, 2)),
    "too few are free": (PAIR, QUAD, [on(0, 1), on(2, share=1)], [], None),
    "a share joins a share": (HALF, QUAD, [on(2, share=250)], [], (2,)),
    "the tightest fit": (Needs(1, 250), QUAD, [on(0, share=250), on(3, share=750)], [], (3,)),
    "a thousandth too much": (HALF, QUAD, [on(0, share=501)], [], (1,)),
    "the smallest device": (ONE, host(80, 16, 40), [], [], (1,)),
    "the smallest that is large enough": (Needs(1, 0, 20 * GIB), host(80, 16, 40), [], [], (2,)),
    "none is large enough": (Needs(1, 0, 17 * GIB), QUAD, [], [], None),
    "one of unknown size is given whole": (Needs(1, 0, GIB), host(None, None), [on(0, share=1)], [], (1,)),
    "a kept process is spared": (ONE, QUAD, [], [on(0), on(1, share=100)], (2,)),
    "even at the cost of a larger device": (ONE, host(16, 80), [], [on(0)], (1,)),
    "a share joins a kept share": (HALF, QUAD, [], [on(3, share=500)], (3,)),
    "a kept process gives way": (ONE, QUAD, [on(0, 1, 3)], [on(2)], (2,)),
    "the last of the RAM": (Needs(memory=4 * GIB), QUAD, [on(memory=60 * GIB)], [], ()),
    "a GPU but no RAM": (Needs(1, WHOLE, memory=5 * GIB), QUAD, [on(memory=60 * GIB)], [], None),
    "kept RAM gives way": (Needs(memory=5 * GIB), QUAD, [], [on(memory=60 * GIB)], ()),
}


@pytest.mark.parametrize(("needs", "machine", "taken", "kept", "numbers"), FITS.values(), ids=FITS)
def test_where_a_job_fits(needs, machine, taken, kept, numbers):
    spot = fit(needs, machine, taken, kept)

    assert (spot and spot.numbers) == numbers


def test_a_device_is_known_by_its_uuid_in_a_container_that_numbers_it_otherwise():
    machine = Machine((Gpu(0, "GPU-b"), Gpu(1, "GPU-c")), GIB)

    assert fit(ONE, machine, [Spot((Gpu(1, "GPU-b"),), WHOLE)]).numbers == (1,)


STRANGERS = {
    "a desktop is none": (200, [], [], 0, 0),
    "use with no booking": (600, [], [], 0, 600),
    "use within a booking": (500, [on(0, share=500)], [], 0, 0),
    "use beyond a booking": (900, [on(0, share=500)], [], 0, 400),
    "a booking of another device": (900, [on(1)], [], 0, 900),
    "a job that has just ended": (900, [], [on(0)], 0, 0),
    "one that was there before that job ended": (900, [], [on(0)], 400, 400),
    "one that has left": (0, [], [on(0)], 400, 0),
    "no reading": (None, [], [], 400, 0),
}


@pytest.mark.parametrize(("used", "booked", "freed", "known", "foreign"), STRANGERS.values(), ids=STRANGERS)
def test_what_counts_as_a_stranger(used, booked, freed, known, foreign):
    machine, before = (Machine((Gpu(0, None, WHOLE, used, share),), GIB) for share in (0, known))

    (gpu,) = with_strangers(machine, ledger(*booked, just_freed=freed), before).gpus

    assert gpu.foreign == foreign


def seen_using(thousandths, *spots, **more):
    """One device, as a worker that has just started sees it."""
    return with_strangers(Machine((Gpu(0, None, WHOLE, thousandths),), GIB), ledger(*spots, **more))


@pytest.mark.parametrize(("used", "fits"), [(500, False), (600, False), (1000, False), (100, True)])
def test_a_job_that_has_not_filled_its_share_hides_no_stranger(used, fits):
    first = fit(HALF, seen_using(500), [])

    assert bool(fit(HALF, seen_using(used, first), [first])) == fits


@pytest.mark.parametrize(("used", "fits"), [(600, False), (100, True)])
def test_nor_does_one_that_has_just_ended(used, fits):
    first = fit(HALF, seen_using(500), [])

    assert bool(fit(ONE, seen_using(used, just_freed=[first]), [])) == fits


def test_no_job_inherits_a_stranger_from_one_that_has_just_ended():
    first, following = fit(HALF, seen_using(500), []), [waiter("next", 1, HALF)]

    assert choose(following, seen_using(450, just_freed=[first]), ledger(just_freed=[first])) == Choice()
    assert choose(following, seen_using(0), ledger()).spot.gpus[0].foreign == 0


def test_a_strangers_device_is_given_only_in_part_and_is_never_reserved():
    machine = Machine((Gpu(0, foreign=500), Gpu(1)), GIB)

    assert (fit(ONE, machine, []).numbers, fit(HALF, machine, []).numbers) == ((1,), (0,))
    assert choose([waiter("pair", 1, PAIR)], machine, ledger(overtaken=OVERTAKINGS)) == Choice()


ORDERS = {
    "the oldest": ([waiter("new", 2, ONE), waiter("old", 1, HALF)], ledger(), "old"),
    "one that doesn't fit is passed": ([waiter("old", 1, FOUR), waiter("new", 2, ONE)], ledger(on(0)), "new"),
    "room for a large job goes to it": ([waiter("old", 1, ONE), waiter("large", 2, FOUR)], ledger(), "large"),
    "but not past a starving one": (
        [waiter("old", 1, ONE), waiter("large", 2, FOUR)],
        ledger(overtaken=OVERTAKINGS),
        "old",
    ),
    "priority before age": ([waiter("old", 1, ONE, rank=1), waiter("urgent", 2, ONE)], ledger(), "urgent"),
    "priority before size and starving": (
        [waiter("large", 1, FOUR, rank=1), waiter("urgent", 2, ONE)],
        ledger(overtaken=1),
        "urgent",
    ),
    "a priority that doesn't fit is passed": (
        [waiter("urgent", 1, FOUR), waiter("lowly", 2, ONE, rank=1)],
        ledger(on(0)),
        "lowly",
    ),
    "no needs, on a full host": ([waiter("one", 1, ONE), waiter("free", 2, Needs())], ledger(on(0, 1, 2, 3)), "free"),
    "none on a closed host": ([waiter("free", 1, Needs())], ledger(admits=False), None),
}


@pytest.mark.parametrize(("waiters", "state", "run"), ORDERS.values(), ids=ORDERS)
def test_which_job_starts(waiters, state, run):
    assert started(choose(waiters, QUAD, state)) == run


def test_only_jobs_with_needs_wait_for_lost_bookings_to_be_made_again():
    state = ledger(opens_at=NOW + 3)

    assert choose([waiter("one", 1, ONE)], QUAD, state) == Choice(look_in=3)
    assert started(choose([waiter("one", 1, ONE), waiter("free", 2, Needs())], QUAD, state)) == "free"


@pytest.mark.parametrize("needs", [ONE, Needs()])
def test_a_retry_shuns_its_last_host_for_a_while_and_holds_up_nobody(needs):
    retry = waiter("retry", NOW - 4, needs, shuns="here", shuns_for=10)

    assert choose([retry], QUAD, ledger()) == Choice(look_in=6)
    assert started(choose([retry, waiter("next", NOW, ONE)], QUAD, ledger())) == "next"
    assert started(choose([retry], QUAD, replace(ledger(), host="there"))) == "retry"
    assert started(choose([replace(retry, place=NOW - 10)], QUAD, ledger())) == "retry"


@pytest.mark.parametrize(("needs", "patience"), [(ONE, OVERTAKINGS), (PAIR, 1), (Needs(memory=33 * GIB), 1)])
def test_a_job_reserves_once_it_has_been_overtaken_often_enough(needs, patience):
    waiters, busy = [waiter("old", 1, needs), waiter("small", 2, HALF)], on(0, 1, 2, 3, share=500, memory=32 * GIB)
    before, after = (choose(waiters, QUAD, ledger(busy, overtaken=count)) for count in (patience - 1, patience))

    assert (before.reservation, after.reservation.run) == (None, "old")
    assert before.spot.numbers == (0,)
    assert after.spot.numbers == (needs.gpus,)  # the first device beyond those that are reserved


def test_the_devices_that_are_nearest_to_being_free_are_reserved():
    state = ledger(on(0, 2), on(1, share=250), overtaken=1)

    reservation = choose([waiter("pair", 1, PAIR)], QUAD, state).reservation

    assert (reservation.spot.numbers, reservation.shortfall) == ((1, 3), 0.25)


def test_a_job_that_the_host_could_never_hold_reserves_nothing():
    waiters = [waiter("huge", 1, Needs(8, WHOLE)), waiter("fat", 2, Needs(memory=65 * GIB)), waiter("one", 3, ONE)]

    choice = choose(waiters, QUAD, ledger(overtaken=OVERTAKINGS))

    assert (started(choice), choice.reservation) == ("one", None)


@pytest.mark.parametrize(
    ("longest", "ends_by", "run"),
    [(100, NOW + 100, "short"), (101, NOW + 100, None), (None, NOW + 100, None), (1, None, None)],
)
def test_reserved_room_is_lent_only_to_a_job_that_is_sure_to_be_gone_in_time(longest, ends_by, run):
    waiters = [waiter("large", 1, FOUR), waiter("short", 2, ONE, longest=longest)]

    choice = choose(waiters, QUAD, ledger(on(0), ends_by=ends_by, overtaken=1))

    assert (started(choice), choice.reservation.run) == (run, "large")


def test_a_reservation_binds_a_worker_of_another_queue_but_not_an_older_starving_job():
    state = ledger(on(0), overtaken=1, reservation=Reservation("large", "", 5, on(0, 1, 2, 3)))

    assert choose([waiter("newer", 6, PAIR)], QUAD, state) == Choice()
    assert started(choose([waiter("older", 4, PAIR)], QUAD, state)) == "older"


@pytest.mark.parametrize(("shortfall_there", "moves"), [(3, True), (2, False), (1, False)])
def test_a_reservation_moves_only_to_a_host_that_is_nearer_to_having_room(shortfall_there, moves):
    large = waiter("large", 1, FOUR, reserved_on="there", shortfall=shortfall_there)

    choice = choose([large, waiter("small", 2, ONE)], QUAD, ledger(on(0, 1)))

    assert (bool(choice.reservation), started(choice)) == ((True, None) if moves else (False, "small"))


def test_a_job_that_has_reserved_elsewhere_starts_wherever_there_is_room():
    assert started(choose([waiter("large", 1, FOUR, reserved_on="there")], QUAD, ledger())) == "large"


sizes = st.sampled_from([None, 2 * GIB, 10 * GIB, 30 * GIB])
any_needs = st.builds(
    Options,
    needs_gpus=st.sampled_from([None, 0.1, 1 / 3, 0.5, 0.81, 1, 2, 4]),
    needs_gpu_memory=sizes,
    needs_memory=sizes,
).map(Needs.of)
machines = st.lists(
    st.tuples(st.sampled_from([None, 16 * GIB, 80 * GIB]), st.sampled_from([0, 0, 300])), max_size=6
).map(lambda gpus: Machine([Gpu(n, None, size, None, foreign) for n, (size, foreign) in enumerate(gpus)], 64 * GIB))
wants = st.builds(Want, any_needs, st.sampled_from([None, 10, 1000]), st.integers(0, 1))


@given(machines, st.lists(wants, min_size=5, max_size=25), st.integers(0, OVERTAKINGS))
def test_a_job_gets_all_that_it_needs_and_nothing_is_given_past_its_whole(machine, wanted, overtaken):
    waiters = [Waiter(str(place), place, want) for place, want in enumerate(wanted)]
    state = ledger(overtaken=overtaken)
    while (choice := choose(waiters, machine, state)).waiter:
        waiters.remove(choice.waiter)
        want, spot = choice.waiter.want, choice.spot or Spot()
        assert (len(set(spot.numbers)), spot.memory) == (want.needs.gpus, want.needs.memory)
        assert all(gpu in machine.gpus and spot.share >= want.needs.share for gpu in spot.gpus)
        assert all(spot.share * gpu.memory >= want.needs.gpu_memory * WHOLE for gpu in spot.gpus if gpu.memory)
        booking = Booking(spot, "", want.longest and NOW + want.longest)
        state = replace(state, bookings=[*state.bookings, booking], reservation=choice.reservation)

    spots = [booking.spot for booking in state.bookings]
    assert all(gpu.foreign + sum(spot.share_of(gpu) for spot in spots) <= WHOLE for gpu in machine.gpus)
    assert sum(spot.memory for spot in spots) <= machine.memory
    assert choice.reservation or not any(fit(one.want.needs, machine, spots) for one in waiters)


@given(machines, any_needs)
def test_an_empty_host_fits_just_what_it_says_it_could_hold(machine, needs):
    machine = with_strangers(machine, ledger())

    assert bool(fit(needs, machine, [])) == machine.could_hold(needs)


loads = st.lists(st.sampled_from([0, 0, 250, 500, 750, WHOLE]), min_size=4, max_size=4).map(
    lambda shares: [on(number, share=share) for number, share in enumerate(shares)]
)


@given(loads, st.integers(1, WHOLE))
def test_a_share_breaks_into_a_free_device_only_if_no_shared_one_has_room(taken, share):
    spot = fit(Needs(1, share), QUAD, taken)

    fullest = max((one.share for one in taken if one.share + share <= WHOLE), default=None)
    assert (spot and taken[spot.numbers[0]].share) == fullest


@given(loads, loads, any_needs)
def test_kept_processes_never_keep_a_job_out_and_go_only_if_they_must(taken, kept, needs):
    spot = fit(needs, QUAD, taken, kept)

    assert bool(spot) == bool(fit(needs, QUAD, taken))
    if fit(needs, QUAD, [*taken, *kept]):
        assert all(taken[n].share + kept[n].share + spot.share <= WHOLE for n in spot.numbers)


def overtakers(victim, stream, lengths):
    """How many of a long stream start before a job that came near its head, on one host of 8 GPUs."""
    others = [Job(f"job-{n}", n / 1000, lengths[n % len(lengths)], stream) for n in range(120)]
    job = Job("victim", 0.0205, 10, victim)
    order = list(replay([*others, job], Jobguard(["here"])).waits)
    return sum(other.arrives > job.arrives for other in order[: order.index(job)])


lengths = st.lists(st.integers(1, 100), min_size=1, max_size=7)


@settings(max_examples=15)
@given(st.sampled_from([ONE, HALF]), lengths)
def test_a_job_that_needs_the_whole_host_is_overtaken_once_at_most(stream, lengths):
    assert overtakers(Needs(8, WHOLE), stream, lengths) <= 1


@settings(max_examples=15)
@given(st.sampled_from([ONE, HALF]), st.sampled_from([FOUR, Needs(8, WHOLE)]), lengths)
def test_a_small_job_is_not_starved_by_large_ones(victim, stream, lengths):
    assert overtakers(victim, stream, lengths) <= OVERTAKINGS


@settings(max_examples=15)
@given(st.sampled_from([ONE, PAIR]), lengths)
def test_nor_is_a_middling_one_by_shares(victim, lengths):
    # While its reserved devices empty, each of the 16 halves can take up to three more jobs of these lengths.
    assert overtakers(victim, HALF, [50 + length for length in lengths]) <= OVERTAKINGS + 3 * 16


def test_on_the_seeded_trace_jobs_wait_half_as_long_as_in_order_and_the_largest_least_of_all():
    jobs = seeded_trace()

    in_order, first_fit, ours = (replay(jobs, policy()) for policy in (InOrder, FirstFit, Jobguard))

    assert 0 < ours.mean <= in_order.mean / 2
    assert sum(ours.of_largest) <= min(sum(in_order.of_largest), sum(first_fit.of_largest))


def test_a_trace_is_read_without_the_jobs_that_never_ran_had_no_gpu_or_took_days(tmp_path):
    rows = ["name,num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time", "share,1,470,5,7,67"]
    (tmp_path / "trace.csv").write_text(
        "\n".join([*rows, "pending,1,1000,0,,9", "cpu,0,0,0,0,9", "long,8,1000,0,0,86401"])
    )

    assert read_trace(tmp_path / "trace.csv") == [Job("share", 5, 60, Needs(1, 470))]


def test_a_low_priority_reserves_nothing_against_a_higher_one():
    waiters = [waiter("lowly", 1, FOUR, rank=1), waiter("urgent", 2, FOUR)]

    assert choose(waiters, QUAD, ledger(on(0), overtaken=OVERTAKINGS)).reservation.run == "urgent"
    assert started(choose([waiters[0], waiter("urgent", 2, ONE)], QUAD, ledger(on(0), overtaken=1))) == "urgent"


def test_an_equal_host_does_not_take_over_a_reservation_whose_shortfall_was_rounded():
    machine, needs = Machine((), 12 * GIB), Needs(memory=10 * GIB)
    large = waiter("large", 1, needs, reserved_on="twin", shortfall=0.66666666666667)

    assert choose([large], machine, ledger(Spot(memory=10 * GIB))).reservation is None
