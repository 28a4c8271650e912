"""Choosing, sharing and listing GPUs."""

import pytest

from schedload._core.hosts.gpus import DeviceProcess
from schedload._model.errors import UsageError
from schedload._model.units import GB, MB
from tests.gpu_fields import A10, A100, H100, T4, gpu_fields


def where(hold):
    return hold and [(slot.host.name, *slot.gpus) for slot in hold.slots]


def share(core, size, **more):
    return core.pick(gpu_mem=size, gpu_shared=True, **more)


@pytest.mark.parametrize(
    ("asked", "index"),
    [
        ({"gpu_model": "A100"}, 2),
        ({"gpu_model": " a100 "}, 2),
        ({"gpu_model": "*h1?0*"}, 0),
        ({"gpu_model": "A10"}, 3),
        ({"gpu_model": "A100*"}, 2),
        ({"gpu_mem": "16G"}, 1),
        ({"gpu_mem": "17G"}, 3),
        ({"gpu_mem": "25G", "gpu_model": "nvidia"}, 2),
        ({"gpus": 1}, 1),
    ],
)
def test_the_smallest_device_that_will_do_is_taken(core, asked, index):
    core.add("a", **gpu_fields(H100, T4, A100, A10))
    assert where(core.pick(**asked)) == [("a", index)]


def test_a_small_device_on_a_busier_host_goes_before_a_large_one(core):
    core.add("large", 64, **gpu_fields(H100, H100))
    core.add("small", 8, dynamic={"report_load": 4}, **gpu_fields(T4, T4))
    assert core.best(gpu_mem="8G", here="large") == "small"
    assert core.best(gpu_mem="8G", rating="adj_load") == "large"


def test_a_fake_host_may_describe_its_devices_at_once_and_in_words(core):
    core.add("a", gpus=2, gpu_model="A100", gpu_mem_total="40G")
    core.add("b", gpus=1, gpu0_model=4090, gpu0_mem_total="lots")
    assert where(core.pick(gpus=2, gpu_model="a100", gpu_mem="40G")) == [("a", 0, 1)]
    assert core.is_impossible(gpu_model="4090", gpu_mem="1G")
    assert core.best(gpu_model="4090") == "b"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"gpu_shared": True}, "gpu_shared needs gpu_mem"),
        ({"gpu_shared": True, "gpu_mem": 0, "gpus": 1}, "gpu_shared needs gpu_mem"),
        ({"gpu_model": "A100", "gpus": 0}, "but gpus is 0"),
        ({"gpu_model": " "}, "must not be empty"),
        ({"gpu_mem": "big"}, "must be a size"),
        ({"gpu_mem": "1G", "hold_time": None}, "need an owned hold"),
    ],
)
def test_bad_requests(core, asked, message):
    with pytest.raises(UsageError, match=message):
        core.request(**asked)


def test_explain_names_the_nearest_device_and_the_models_that_there_are(core):
    core.add("a", **gpu_fields(T4, A100))
    core.add("b", **gpu_fields(T4))
    core.add("plain")
    assert "gpu1_model = 'NVIDIA A100-SXM4-40GB'" in core.explain(gpu_mem="20G")["text"]
    large = core.explain(gpu_mem="41G")
    assert large["outcome"] == "impossible"
    assert [miss["hostname"] for miss in large["nearest"]] == ["a", "b", "plain"]
    assert "the nearest, GPU 1 (NVIDIA A100-SXM4-40GB, 40G), is too small" in large["text"]
    assert core.explain(gpu_model="V100")["notes"][0] == (
        "no GPU is of the model V100; the models are NVIDIA A100-SXM4-40GB, Tesla T4"
    )
    assert core.is_impossible(gpu_model="T4", gpu_mem="20G")
    share(core, "30G")
    later = core.explain(gpu_model="A100")
    assert later["outcome"] == "not_now"
    assert "GPU 1 (NVIDIA A100-SXM4-40GB, 40G), is shared" in later["text"]
    assert "has 10G free" in core.explain(gpu_mem="20G", gpu_shared=True)["text"]


def test_a_withheld_device_is_never_offered_and_a_failed_one_may_be_later(core):
    mig = {"gpu0_withheld": "in MIG mode", "dynamic": {"gpu0_failed": 1, "gpu1_failed": 1}}
    core.add("a", **gpu_fields(A100, T4), **mig)
    assert core.is_impossible(gpu_model="A100") and core.is_impossible(gpus=2)
    assert "GPU 0 is withheld: in MIG mode" in core.explain(gpus=1)["text"]
    waiter = core.queue(gpus=1)
    core.report("a", gpu1_failed=0)
    assert where(waiter.hold) == [("a", 1)]


@pytest.mark.parametrize(
    ("match", "indexes"),
    [
        ('glob(gpu_model, "*A100*")', [1]),
        ("gpu_model == 'Tesla T4'", [0]),
        ("gpu_model != 'Tesla T4' and cpus > 1", [1, 2]),
        ("(rack == 2 or 'H100' in gpu_model) and (cpus > 1 or rack == 9)", [2]),
        ("gpu_mem_total > 20*GB and gpu_mem_total < 50*GB", [1]),
        ("gpu_model == 'Tesla T4' and rack == 2", []),
        ("gpu_model == 'V100'", []),
    ],
)
def test_a_match_on_the_model_or_the_memory_chooses_among_the_devices(core, match, indexes):
    core.add("a", rack=1, **gpu_fields(T4, A100, H100))
    assert core.is_impossible(gpus=1, match=match) == (not indexes)
    assert core.capacity(gpus=1, match=match) == len(indexes)
    granted = [where(core.pick(gpus=1, match=match)) for _ in range(len(indexes) + 1)]
    assert granted == [*([("a", index)] for index in indexes), None]


def test_such_a_match_is_checked_for_slips_and_waits_for_a_field_that_moves(core):
    core.add("a", dynamic={"cool": 0}, **gpu_fields(T4, A100))
    assert (
        "(Tesla T4, 16G), does not match" in core.explain(gpus=1, match="gpu_model == 'X'")["text"]
    )
    with pytest.raises(UsageError, match="did you mean cool"):
        core.check_expressions(gpus=1, match="gpu_model == 'Tesla T4' or coool")
    waiter = core.queue(gpus=1, match="gpu_model == 'X' or cool")
    core.report("a", cool=1)
    assert where(waiter.hold) == [("a", 0)]


@pytest.mark.parametrize(
    ("mebibytes", "met", "unmet"),
    [
        (15360, "16G", "16.1G"),  # T4
        (23028, "24G", "25G"),  # A10
        (24564, "24G", "25G"),  # RTX 4090
        (46068, "48G", "49G"),  # L40S
        (81559, "80G", "81G"),  # H100
        (11264, "11G", "12G"),  # RTX 2080 Ti, which is not sold as 12G
    ],
)
def test_a_whole_device_goes_by_its_nameplate_and_a_share_does_not(core, mebibytes, met, unmet):
    core.add("a", **gpu_fields(("card", mebibytes * MB)))
    assert core.is_impossible(gpu_mem=unmet)
    assert core.is_impossible(gpu_mem=mebibytes * MB + 1, gpu_shared=True)
    assert core.capacity(gpu_mem=mebibytes * MB, gpu_shared=True) == 1
    assert not core.is_impossible(gpu_mem=met) and core.pick(gpu_mem=met)


def test_a_device_in_exclusive_mode_takes_one_job_at_a_time(core):
    core.add("a", gpu0_exclusive=1, **gpu_fields(A100))
    assert core.capacity(gpu_mem="4G", gpu_shared=True) == 1
    assert core.is_impossible(gpu_mem="4G", gpu_shared=True, count=2)
    first, waiter = share(core, "4G"), core.queue(gpu_mem="4G", gpu_shared=True)
    assert "takes one job at a time" in core.explain(gpu_mem="4G", gpu_shared=True)["text"]
    assert not waiter.hold
    core.release(first)
    assert waiter.hold


def test_a_device_with_no_memory_of_its_own_is_judged_by_the_hosts(core):
    core.add("a", 20, gpus=1, gpu_unified=1, mem_total=120 * GB, dynamic={"mem_free": 110 * GB})
    assert core.is_impossible(gpu_mem="100G", mem="30G") and core.is_impossible(gpu_mem="130G")
    assert core.capacity(gpu_mem="20G", gpu_shared=True, mem="10G") == 3
    whole = core.pick(gpu_mem="100G")
    assert core.pick(mem="20G") is None
    core.release(whole)
    hog = core.pick(mem="60G")
    assert core.gpu_rows()[0]["mem_free"] == 50 * GB
    waiter = core.queue(gpu_mem="60G")
    assert not waiter.hold
    core.release(hog)
    assert waiter.hold


def test_parts_are_given_devices_in_an_order_that_works(core):
    core.add("a", **gpu_fields(T4, A10, A100))
    parts = [{"gpu_model": "*[4B]"}, {"gpu_model": "*[40]"}, {"gpu_model": "*0"}]
    assert where(core.pick(*parts)) == [("a", 2), ("a", 0), ("a", 1)]


# Shares


def test_shares_fill_one_device_of_the_farm_before_they_open_another(core):
    for name in "ab":
        core.add(name, 16, **gpu_fields(A100, A100))
    taken = [where(share(core, size)) for size in ("15G", "15G", "15G", "10G", "25G")]
    assert taken == [[("a", 0)], [("a", 0)], [("b", 0)], [("a", 0)], [("b", 0)]]


def test_whole_and_shared_devices_are_kept_apart(core):
    core.add("a", **gpu_fields(A100, A100))
    whole, small = core.pick(gpu_mem="1G"), share(core, "1G")
    assert where(whole) + where(small) == [("a", 0), ("a", 1)]
    waiters = core.queue(gpus=1), core.queue(gpu_mem="40G", gpu_shared=True)
    assert not core.served()
    core.release(small)
    assert core.served() == [waiters[0]]


def test_a_share_joins_a_device_that_shares_keep_busy_but_not_one_that_an_outsider_does(core):
    core.add("a", **gpu_fields(A100, A100), dynamic={"gpu0_busy": 1})
    share(core, "10G")
    core.report("a", gpu1_busy=1, gpu1_mem_used=9 * GB)
    assert where(share(core, "30G")) == [("a", 1)]
    assert share(core, "1G") is None


def test_a_watched_share_is_charged_the_larger_of_what_it_holds_and_uses(core):
    core.add("a", **gpu_fields(A100))
    jobs = [core.attach(share(core, "10G", session="s", serial=pid), pid) for pid in (1, 2)]

    def free_while_using(*sizes):
        owners = [(job,) for job in jobs] + [()]
        using = [
            DeviceProcess(0, 9, size * GB, jobs=its)
            for size, its in zip(sizes, owners, strict=True)
        ]
        core.report("a", gpu_processes=tuple(using), gpu0_mem_used=sum(sizes) * GB + 32 * MB)
        return core.capacity(gpu_mem="1G", gpu_shared=True, hold_load=0.01)

    assert free_while_using(1, 2, 0) == 20
    assert free_while_using(15, 2, 0) == 15
    assert free_while_using(15, 2, 5) == 9


def test_use_that_no_job_explains_is_not_taken_for_that_of_a_later_share(core):
    core.add("a", 8, **gpu_fields(A100))
    share(core, "10G")
    core.report("a", gpu0_mem_used=25 * GB)
    assert share(core, "16G") is None
    assert share(core, "10G")
    assert share(core, "6G") is None
    core.report("a", gpu0_mem_used=35 * GB)
    assert share(core, "5G")


@pytest.mark.parametrize(("user", "free"), [("guest", 2), ("ann", 20), ("root", 20), (None, 20)])
def test_only_a_process_that_could_be_a_shares_own_is_taken_for_it(make, user, free):
    old, new = make(), make()
    old.add("a", **gpu_fields(A100))
    share(old, "20G", user="ann", hold_key="k")
    new.restore_from(old)
    new.add("a", **gpu_fields(A100))
    for core in (old, new):
        core.report("a", gpu_processes=(DeviceProcess(0, 9, 18 * GB, user),), gpu0_mem_used=18 * GB)
        assert core.gpu_rows()[0]["mem_free"] == free * GB


def test_a_share_is_not_charged_for_earlier_use_once_that_is_freed(core):
    core.add("a", 8, **gpu_fields(A100))
    first, _, _ = (share(core, "10G") for _ in range(3))
    core.report("a", gpu0_mem_used=30 * GB)
    core.release(first)
    assert share(core, "10G") and not share(core, "1G")
    core.report("a", gpu0_mem_used=20 * GB)
    core.report("a", gpu0_mem_used=30 * GB)
    assert share(core, "10G")


@pytest.mark.parametrize(
    ("asked", "passes"),
    [
        ({"gpus": 1}, True),
        ({"gpu_mem": "4G", "gpu_shared": True}, True),
        ({"gpu_model": "T4", "cpus": 3, "mem": "8G"}, True),
        ({"gpu_model": "T4", "cpus": 4}, False),
        ({"gpu_model": "T4", "mem": "9G"}, False),
        ({"gpu_mem": "20G"}, False),
        ({"gpus": 2}, False),
        ({"gpus": 1, "count": 2}, False),
    ],
)
def test_a_starved_waiter_keeps_only_what_it_could_use_from_other_gpu_jobs(make, asked, passes):
    core = make(starvation_age=60)
    core.add("a", 8, mem_total=16 * GB, dynamic={"mem_free": 16 * GB}, **gpu_fields(T4, A100, A100))
    running = core.pick(gpu_model="A100")
    starved = core.queue(gpus=2, gpu_model="A100", cpus=4, mem="8G")
    core.advance(61, step=1)
    assert bool(core.pick(**asked, hold_time=600)) == passes
    core.release(running)
    assert starved.hold


def test_a_stream_of_shares_does_not_starve_a_whole_device(make):
    core = make(starvation_age=60)
    core.add("a", 8, **gpu_fields(A100))
    running, whole = share(core, "5G"), core.queue(gpus=1)
    core.advance(61, step=1)
    assert share(core, "5G") is None
    core.release(running)
    assert whole.hold


def test_shares_survive_a_restart(make):
    old, new = make(), make()
    old.add("a", **gpu_fields(A100, A100))
    share(old, "15G", hold_key="one"), share(old, "15G", hold_key="two")
    assert old.is_durable()
    new.restore_from(old)
    new.add("a", **gpu_fields(A100, A100))
    new.advance(1)
    assert where(new.pick(gpus=1)) == [("a", 1)]
    assert share(new, "11G") is None
    assert where(share(new, "10G")) == [("a", 0)]


def test_a_claimed_share_is_taken_in_only_where_it_still_fits(core):
    core.add("a", 8, **gpu_fields(A100, A100), dynamic={"gpu0_busy": 1, "gpu0_mem_used": 39 * GB})
    core.pick(gpus=1)

    def claim(key, gpu, size):
        slot = {"host": "a", "gpus": [gpu], "gpu_mem": size * GB}
        return {"hold_key": key, "slots": [slot], "exclusive": True}

    claims = claim("x", 0, 20), claim("y", 0, 20), claim("over", 0, 1), claim("held", 1, 1)
    assert core.claim(*claims, claim("whole", 0, 0)) == ["over", "held", "whole"]


# The listing


def test_the_listing_says_who_is_on_each_device(core):
    core.add("a", **gpu_fields(H100, T4, A100))
    job = core.attach(core.pick(gpu_model="H100", user="ann", session="s"), 7)
    share(core, "10G", user="bo")
    processes = (
        DeviceProcess(0, 7, GB, "ann", jobs=(job,)),
        DeviceProcess(0, 8, GB, "cy"),
        DeviceProcess(1, 9, GB, "ann"),
        DeviceProcess(1, 10, GB),
    )
    core.report("a", gpu_processes=processes, gpu0_mem_used=2 * GB, gpu2_busy=1)
    rows = core.gpu_rows()
    assert [(row["index"], row["state"], row["mem_free"] / GB, row["users"]) for row in rows] == [
        (0, "held", 78, ["ann", "cy"]),
        (1, "shared", 6, ["bo", "ann"]),
        (2, "busy", 40, []),
    ]
    assert [one["outside"] for row in rows for one in row["processes"]] == [False, *[True] * 3]


def test_a_device_is_marked_once_it_has_been_held_and_idle_for_long(make):
    core = make(gpu_idle_after=600)
    core.add("a", **gpu_fields(A100, A100), dynamic={"gpu0_util": 0, "gpu1_util": 0})
    core.add("unmeasured", **gpu_fields(T4))
    core.advance(5000)
    core.pick(gpu_model="A100"), core.pick(gpu_model="T4")

    def idle_after(seconds, **fields):
        core.advance(seconds)
        core.report("a", **fields)
        return [row["idle"] for row in core.gpu_rows()]

    assert idle_after(599) == [None] * 3
    assert idle_after(1, gpu0_busy=1, gpu0_mem_used=30 * GB) == [600, None, None]
    assert idle_after(1, gpu0_util=50) == [None] * 3
    assert idle_after(1000, gpu0_util=0) == [None] * 3
    assert idle_after(700) == [700, None, None]


def test_a_sensor_may_give_a_devices_figures_as_text(make):
    core = make(gpu_idle_after=10)
    core.add("a", gpus=1, dynamic={"gpu0_util": "0.00", "gpu0_mem_used": "1e3"})
    core.pick(gpus=1)
    core.advance(60)
    (row,) = core.gpu_rows()
    assert (row["util"], row["mem_used"], row["idle"]) == (0, 1000, 60)
