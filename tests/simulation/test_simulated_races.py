"""Races that seeds have found, staged by hand, since a seed's history changes with the engine."""

from dataclasses import replace

import pytest

from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import ASYNC
from tiered._core.coherence.witness import endings_of
from tiered._core.transactions import Transaction
from tiered._core.writing import sender
from tiered._core.writing.edits import Key
from tiered._store.events import Cause, Change, Kind

from .plan import Plan
from .scheduler import Cancelled
from .world import World

CALM = Plan(2, 1, 1.0, 0.5, 30.0, 0.0, 0, False, False, [], {}, {"a": {}}, [], [])


@pytest.fixture
def world(request):
    with World(getattr(request, "param", 0), False, CALM).running() as world:
        yield world


def begin(world, node, flow):
    """Start a call. Its result appears in the list."""
    results = []

    async def run():
        results.append(await flow)

    world.scheduler.spawn(world.members[node], run())
    return results


def wait(world, seconds):
    world.scheduler.advance(world.scheduler.now + seconds)


def finish(world, node, flow):
    results = begin(world, node, flow)
    while not results:
        wait(world, 0.001)
    return results[0]


def loader(world, value, seconds=0.0, runs=None):
    async def load(key):
        if runs is not None:
            runs.append(value)
        await world.scheduler.sleep(seconds)
        return value

    return load


def spaces(world):
    return [member.namespace("a") for member in world.members]


@pytest.mark.parametrize("kind", ["clear", "tags"])
def test_a_set_that_waits_for_trust_yields_to_a_later_invalidation(world, kind):
    (here, there), member = spaces(world), world.members[0]
    world.primary.frozen_until = 0.1
    begin(world, 0, here.aset(1, "old", tags=["t"]))
    wait(world, 0.01)
    finish(world, 0, here.aclear() if kind == "clear" else member.cache.ainvalidate_tags("t"))
    wait(world, 0.1)
    assert finish(world, 0, here.aget(1)) is None
    assert finish(world, 1, there.aget(1)) is None


def test_a_nodes_first_set_is_stored(world):
    here, there = spaces(world)
    finish(world, 0, here.aset(1, "new"))
    assert finish(world, 1, there.aget(1)) == "new"


def test_callers_behind_a_load_from_an_old_snapshot_share_one_load(world):
    (here, _), runs = spaces(world), []

    async def in_a_snapshot():
        transaction = Transaction(world.members[0].node.spaces, writing=False)
        await world.scheduler.sleep(0.1)
        await here.aget_or_load(1, loader(world, "old", 0.2))
        transaction.discard()

    begin(world, 0, in_a_snapshot())
    wait(world, 0.02)
    finish(world, 0, here.ainvalidate(1))
    wait(world, 0.15)
    readers = [
        begin(world, 0, here.aget_or_load(1, loader(world, "new", 0.1, runs))) for _ in "abc"
    ]
    wait(world, 1)
    assert readers == [["new"]] * 3
    assert runs == ["new"]


def test_a_slow_load_in_an_outage_is_stale_a_window_after_it_began(world):
    here, there = spaces(world)
    world.members[0].network.refuse = 60
    begin(world, 0, here.aget_or_load(1, loader(world, "old", 2)))
    wait(world, 0.1)
    assert finish(world, 1, there.ainvalidate(1))
    wait(world, 2)
    found = finish(world, 0, here.alookup(1))
    assert (found.value, found.stale) == ("old", True)
    assert finish(world, 0, here.alookup(1, loader(world, "new"), fresh=True)).value == "new"


def send_twice(world, monkeypatch, method, late):
    """The first node's next such request breaks its connection, and its first copy lands late."""
    network = world.members[0].network
    real = getattr(network, method)

    def twice(call, *arguments):
        monkeypatch.setattr(network, method, real)
        network.counters.opened += 1
        network.counters.resent += 1
        copy = Budget(ASYNC, 0.5)
        world.scheduler.at(
            world.scheduler.now + late, lambda: begin(world, 0, real(copy, *arguments))
        )
        return real(call, *arguments)

    monkeypatch.setattr(network, method, twice)


def test_the_late_copy_of_a_claim_does_not_let_an_overtaken_load_fill(world, monkeypatch):
    here, there = spaces(world)
    send_twice(world, monkeypatch, "claim", late=0.1)
    begin(world, 0, here.aget_or_load(1, loader(world, "old", 0.2)))
    wait(world, 0.05)
    assert finish(world, 1, there.ainvalidate(1))
    wait(world, 0.3)
    assert finish(world, 1, there.aget(1)) is None


def test_late_copies_of_a_set_do_not_bring_its_value_back(world, monkeypatch):
    here, there = spaces(world)
    send_twice(world, monkeypatch, "write", late=0.1)
    finish(world, 0, here.aset(1, "old"))
    assert finish(world, 1, there.aget(1)) == "old"
    assert finish(world, 1, there.ainvalidate(1))
    wait(world, 0.3)
    assert finish(world, 1, there.aget(1)) is None


# The seed decides which of the node's tasks runs first after the pause.
@pytest.mark.parametrize("world", range(8), indirect=True)
def test_a_pause_during_a_catch_up_is_not_held_against_redis(world):
    (here, there), member = spaces(world), world.members[0]
    begin(world, 0, here.aget_or_load(1, loader(world, "old", 10)))
    wait(world, 0.1)
    member.network.subscribed, member.paused_until = False, 2.0
    assert finish(world, 1, there.ainvalidate(1))
    finish(world, 1, there.aget_or_load(1, loader(world, "new")))
    world.primary.frozen_until = 2.1
    reader = begin(world, 0, here.aget_or_load(1, loader(world, "new")))
    world.scheduler.advance(2.05)
    member.paused_until = 4.0
    wait(world, 20)
    assert reader == ["new"]


def divert_next_write(world, monkeypatch, instead):
    """The first node's next write goes to `instead`, and later ones to Redis again."""
    network = world.members[0].network
    real = network.write

    async def once(call, commit):
        monkeypatch.setattr(network, "write", real)
        return await instead(call, commit)

    monkeypatch.setattr(network, "write", once)


def hold_up_next_write(world, monkeypatch):
    real = world.members[0].network.write

    async def held_up(call, commit):
        await world.scheduler.sleep(0.05)
        return await real(call, commit)

    divert_next_write(world, monkeypatch, held_up)


def test_a_set_that_a_close_overtakes_answers_true_only_if_it_is_stored(world, monkeypatch):
    (here, there), member = spaces(world), world.members[0]
    finish(world, 0, here.aget(1))
    hold_up_next_write(world, monkeypatch)
    answer = begin(world, 0, here.aset(1, "new"))
    wait(world, 0.001)
    finish(world, 0, member.cache.aclose())
    wait(world, 0.2)
    assert answer == [finish(world, 1, there.aget(1)) == "new"]


def test_the_latest_invalidation_is_sent_again_whichever_reply_came_last(world, monkeypatch):
    (here, there), network = spaces(world), world.members[0].network
    real = network.write

    async def with_a_slow_reply(call, commit):
        receipt = await real(call, commit)
        await world.scheduler.sleep(0.2)
        return receipt

    finish(world, 1, there.aget(1))
    divert_next_write(world, monkeypatch, with_a_slow_reply)
    begin(world, 0, here.ainvalidate(1))
    wait(world, 0.05)
    finish(world, 1, there.aget_or_load(1, loader(world, "old")))
    other = world.members[1]
    other.network.subscribed, other.paused_until = False, world.scheduler.now + 1
    assert finish(world, 0, here.ainvalidate(1))
    wait(world, 0.3)
    world.primary.damaged.add("all")
    wait(world, 1.5)
    assert finish(world, 1, there.aget(1)) is None


def test_a_cancelled_touch_hides_no_value_from_its_node(world):
    here, _ = spaces(world)
    finish(world, 0, here.aset(1, "session"))
    touch = world.scheduler.spawn(world.members[0], here.atouch(1, "1h"))
    while not touch.turn:
        wait(world, 1e-5)
    world.scheduler.cancel(touch, for_good=True)
    assert finish(world, 0, here.aget(1)) == "session"


def test_a_held_up_set_of_none_yields_to_a_later_clear_of_absents(world, monkeypatch):
    here, there = spaces(world)
    finish(world, 0, here.aget(1))
    hold_up_next_write(world, monkeypatch)
    begin(world, 0, here.aset(1, None))
    wait(world, 0.01)
    finish(world, 0, here.aclear(absent_only=True))
    wait(world, 0.1)
    assert finish(world, 1, there.aget(1, "missing")) == "missing"


def test_the_last_delete_of_a_node_that_never_reached_redis_spares_a_newer_lock(world):
    (here, there), member = spaces(world), world.members[0]
    member.network.refuse = 60
    assert not finish(world, 0, here.adelete(1))
    wait(world, 0.1)
    assert finish(world, 1, there.aadd(1, "holder"))
    member.network.refuse = 0
    finish(world, 0, member.cache.aclose())
    assert not member.node.queue.pending
    assert not finish(world, 1, there.aadd(1, "second holder"))


def test_a_set_that_lands_after_its_deadline_undoes_no_delete(world, monkeypatch):
    (here, there), network = spaces(world), world.members[0].network
    real, sent = network.write, []

    async def lost(call, commit):
        sent.append(commit)
        await world.scheduler.sleep(call.left)
        raise NoReply

    divert_next_write(world, monkeypatch, lost)
    assert not finish(world, 0, here.aset(1, "session"))
    wait(world, 1)
    finish(world, 1, there.adelete(1))
    finish(world, 0, real(Budget(ASYNC, 0.5), sent[0]))
    assert finish(world, 1, there.aget(1)) is None


def test_an_incr_on_a_shard_counts_once_while_its_counter_awaits_a_witness():
    with World(0, False, replace(CALM, sharded=True)).running() as world:
        (here, there), (counting, witness) = spaces(world), world.members
        finish(world, 1, there.aget(0))
        assert [finish(world, 0, here.aincr(1)) for _ in range(3)] == [1, 2, 3]
        wait(world, 1)
        counting.node.log.witness.look_away()
        witness.paused_until = world.scheduler.now + 0.1
        world.primary.replication_id += 1
        world.primary.damaged.add("meta")
        world.primary.repair()
        assert [finish(world, 0, here.aincr(1)) for _ in range(2)] == [4, 5]


def test_another_nodes_resend_of_an_earlier_call_stands_for_no_later_one(world):
    queue = world.members[0].node.queue
    earlier, later = (
        Change(Kind.KEY, "a", ["1"], bytes([time]) * 16, latest=time, late=True) for time in (1, 2)
    )
    queue.send_again([later, earlier])
    queue.sent_by_another(earlier)
    assert queue.pending
    queue.sent_by_another(later)
    assert not queue.pending


def test_a_release_is_made_again_on_a_shard_that_cannot_say_what_it_lost():
    with World(0, False, replace(CALM, sharded=True)).running() as world:
        here, there = spaces(world)
        assert finish(world, 0, here.aadd(1, "holder"))
        world.primary.bookmark = None
        snapshot = world.primary.snapshot()
        assert finish(world, 0, here.adelete(1))
        wait(world, 0.1)
        world.primary.restore_shard(snapshot)
        wait(world, 5)
        assert finish(world, 1, there.aget(1)) is None


def test_each_invalidation_waits_for_the_nodes_own_set_that_is_on_its_way(world, monkeypatch):
    (here, _), network = spaces(world), world.members[0].network
    real = network.write

    async def held_up(call, commit):
        commit.prompt += 1  # As on a slow link, where a request's allowance is long.
        await world.scheduler.sleep(0.003)
        return await real(call, commit)

    finish(world, 0, here.aget(1))
    divert_next_write(world, monkeypatch, held_up)
    begin(world, 0, here.aset(1, "old"))
    while network.write != real:
        wait(world, 1e-5)
    begin(world, 0, here.ainvalidate(1))
    assert finish(world, 0, here.ainvalidate(1))
    kinds = [event.changes[0].cause for event in world.history.events]
    assert kinds[0] == Cause.SET


def test_a_write_that_a_new_epoch_acknowledged_and_lost_is_sent_again(monkeypatch):
    with World(0, False, replace(CALM, blind=True)).running() as world:
        (here, _), network, server = spaces(world), world.members[0].network, world.primary
        finish(world, 0, here.aget_or_load(1, loader(world, "old")))
        wait(world, 1)
        real = network.write

        async def rolled_back(call, commit):
            server.damaged.add("meta")
            server.repair()
            snapshot = server.snapshot()
            receipt = await real(call, commit)
            server.restore(snapshot)
            return receipt

        divert_next_write(world, monkeypatch, rolled_back)

        async def write_and_read():
            return await here.ainvalidate(1), await here.aget(1)

        assert finish(world, 0, write_and_read()) == (True, None)


def test_a_held_up_save_of_a_session_outlasts_a_later_overflow(world, monkeypatch):
    here, there = spaces(world)
    finish(world, 0, here.aget(1))
    finish(world, 1, there.aget(1))
    hold_up_next_write(world, monkeypatch)
    node, other = (member.node for member in world.members)
    key = Key(Budget(ASYNC, 0.5), here._space, 1)
    saved = begin(world, 0, node.edits.put(key, "session", 60, if_live=None))
    wait(world, 0.01)
    finish(world, 1, other.writer.send(Budget(ASYNC, 0.5), [(Kind.CLEAR, "a", "")], Cause.OVERFLOW))
    wait(world, 0.1)
    assert (saved, finish(world, 1, there.aget(1))) == ([True], "session")


@pytest.mark.parametrize("call", ["set", "save"])
@pytest.mark.parametrize("overtaken", [False, True])
def test_a_set_below_a_shards_floor_is_stored_again_only_over_itself(monkeypatch, call, overtaken):
    with World(0, False, replace(CALM, sharded=True)).running() as world:
        (here, there), member = spaces(world), world.members[0]
        finish(world, 0, here.aget(1))
        member.network.subscribed, real = False, member.network.log
        assert finish(world, 1, there.aclear())

        async def held_up(*arguments):
            monkeypatch.setattr(member.network, "log", real)
            await world.scheduler.sleep(0.05)
            return await real(*arguments)

        monkeypatch.setattr(member.network, "log", held_up)
        save = member.node.edits.put(Key(Budget(ASYNC, 0.5), here._space, 1), 50, 60, if_live=None)
        stored = begin(world, 0, save if call == "save" else save.close() or here.aset(1, 50))
        wait(world, 0.02)
        if overtaken:
            assert finish(world, 1, there.aincr(1)) == 1
        wait(world, 0.2)
        assert stored == [not overtaken]
        assert finish(world, 1, there.aincr(1)) == (2 if overtaken else 51)
        assert finish(world, 0, here.aget(1)) == (2 if overtaken else 51)


def test_a_batch_gives_way_to_later_writes_key_by_key(world, monkeypatch):
    here, there = spaces(world)
    finish(world, 0, here.aget(1))
    hold_up_next_write(world, monkeypatch)
    stored = begin(world, 0, here.aset_many({1: "old", 2: "old"}))
    finish(world, 1, there.ainvalidate(3))  # So that Redis refuses the batch at first.
    wait(world, 0.02)
    hold_up_next_write(world, monkeypatch)
    for key in 1, 2:
        begin(world, 0, here.aset(key, "new"))
        wait(world, 0.045)
    wait(world, 1)
    assert stored == [True]
    assert finish(world, 1, there.aget_many([1, 2])) == {1: "new", 2: "new"}


def test_a_held_up_replace_of_no_value_answers_false(world, monkeypatch):
    here, there = spaces(world)
    finish(world, 0, here.aget(1))
    hold_up_next_write(world, monkeypatch)
    key = Key(Budget(ASYNC, 0.5), here._space, 1)
    replaced = begin(world, 0, world.members[0].node.edits.put(key, "new", 60, if_live=True))
    wait(world, 0.02)
    finish(world, 1, there.ainvalidate(1))
    wait(world, 0.1)
    assert replaced == [False]


@pytest.mark.parametrize("call", ["replace", "release"])
def test_a_conditional_write_on_a_shard_heeds_a_clear_that_its_node_has_not_heard(call):
    with World(0, False, replace(CALM, sharded=True)).running() as world:
        (here, there), member = spaces(world), world.members[0]
        assert finish(world, 0, here.aadd(1, "holder"))
        member.network.subscribed = False
        assert finish(world, 1, there.aclear())
        key, edits = Key(Budget(ASYNC, 0.5), here._space, 1), member.node.edits
        if call == "release":
            assert not finish(world, 0, edits.delete(key, only="holder"))
        else:
            assert finish(world, 1, there.aset(1, "old"))
            assert finish(world, 0, edits.put(key, "new", 60, if_live=True))
            wait(world, 0.5)
            assert finish(world, 1, there.aget(1)) == "new"


def test_a_set_that_gave_way_is_confirmed_while_its_nodes_clear_is_under_way(world, monkeypatch):
    here, there = spaces(world)
    finish(world, 0, here.aget(1))
    hold_up_next_write(world, monkeypatch)
    stored = begin(world, 0, here.aset(1, "old"))
    wait(world, 0.02)
    assert finish(world, 1, there.aset(1, "new"))
    wait(world, 0.01)
    hold_up_next_write(world, monkeypatch)
    cleared = begin(world, 0, here.aclear())
    wait(world, 1)
    assert (stored, cleared) == ([True], [True])


@pytest.mark.parametrize("call", ["clear", "tag"])
def test_a_node_keeps_no_value_that_its_own_held_up_call_has_ended(world, monkeypatch, call):
    (here, there), cache = spaces(world), world.members[0].cache
    finish(world, 0, here.aget(1))
    hold_up_next_write(world, monkeypatch)
    begin(world, 0, here.aclear() if call == "clear" else cache.ainvalidate_tags("tag"))
    wait(world, 0.02)
    assert finish(world, 0, here.aset(1, "value", tags="tag"))
    wait(world, 0.1)
    assert finish(world, 0, here.aget(1)) == finish(world, 1, there.aget(1))


@pytest.mark.parametrize("later", ["set", "delete"])
@pytest.mark.parametrize("call", ["set", "add"])
def test_a_recheck_spares_a_value_that_overtook_a_later_call_on_its_shard(monkeypatch, call, later):
    with World(0, False, replace(CALM, sharded=True)).running() as world:
        (here, there), (first, second) = spaces(world), world.members
        finish(world, 0, here.aget(1)), finish(world, 1, there.aget(1))

        def hold_up(network, step, seconds):
            real = getattr(network, step)

            async def held_up(*arguments):
                monkeypatch.setattr(network, step, real)
                await world.scheduler.sleep(seconds)
                return await real(*arguments)

            monkeypatch.setattr(network, step, held_up)

        if call == "add":  # This makes room for it.
            hold_up(first.network, "edit", 0.04)
            begin(world, 0, here.adelete(1))
            wait(world, 0.01)
        hold_up(first.network, "edit", 0.05)
        hold_up(second.network, "log", 0.2)
        stored = begin(world, 0, getattr(here, "a" + call)(1, 50))
        wait(world, 0.01)
        begin(world, 1, there.aset(1, 7) if later == "set" else there.adelete(1))
        wait(world, 0.5)
        assert (stored, finish(world, 1, there.aincr(1))) == ([True], 51)
        witness = second.node.log.witness
        endings = endings_of(second.node.remote, witness.since(0))
        finish(world, 1, witness.mend(Budget(ASYNC, 0.5), endings))
        assert finish(world, 1, there.aincr(1)) == 52


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("floor", [(Kind.CLEAR, "a", ""), (Kind.TAG, "", "t")])
def test_a_cancelled_floor_that_lands_late_frees_no_newer_lock(monkeypatch, floor, sharded):
    plan = replace(CALM, sharded=sharded, spaces={"a": {"tags": lambda key, value: ["t"]}})
    with World(0, False, plan).running() as world:
        (here, there), member = spaces(world), world.members[0]
        real, sent = member.network.write, []

        async def cancelled(call, commit):
            sent.append(commit)
            raise Cancelled

        async def commit():
            with pytest.raises(Cancelled):
                await member.node.writer.send(Budget(ASYNC, 0.5), [(Kind.KEY, "a", "2"), floor])

        finish(world, 0, here.aget(1))
        divert_next_write(world, monkeypatch, cancelled)
        finish(world, 0, commit())
        wait(world, 0.2)
        assert finish(world, 1, there.aadd(1, "holder"))
        finish(world, 0, real(Budget(ASYNC, 0.5), sent[0]))
        assert not finish(world, 1, there.aadd(1, "second holder"))


def test_a_node_keeps_no_value_that_it_read_behind_its_own_held_up_tag(world, monkeypatch):
    (here, there), cache = spaces(world), world.members[0].cache
    warm_up(world)
    hold_up_next_write(world, monkeypatch)
    begin(world, 0, cache.ainvalidate_tags("tag"))
    wait(world, 0.02)
    assert finish(world, 1, there.aset(1, "value", tags="tag"))
    wait(world, 0.005)
    finish(world, 0, here.aget(1))
    wait(world, 1)
    assert finish(world, 0, here.aget(1)) is finish(world, 1, there.aget(1)) is None


VARIED = replace(CALM, spaces={"a": {"vary_by": lambda: "ann"}})


def warm_up(world):
    for node, space in enumerate(spaces(world)):
        assert finish(world, node, space.aset(0, "warm"))
    wait(world, 1)


async def commit_a_clear_and_a_set(world):
    node, here = world.members[0].node, spaces(world)[0]
    transaction = Transaction(node.spaces, writing=True)
    await here.aclear(), await here.aset(1, "new")
    transaction.discard()
    ticket = node.writer.queue([*transaction.targets, *transaction.staged], transaction.updates())
    return await node.writer.deliver(Budget(ASYNC, 0.5), ticket)


@pytest.mark.parametrize("plan", [CALM, VARIED])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_value_follows_its_calls_floor_that_is_refused_at_first(monkeypatch, plan, sharded):
    with World(0, False, replace(plan, sharded=sharded)).running() as world:
        warm_up(world)
        hold_up_next_write(world, monkeypatch)
        assert finish(world, 0, commit_a_clear_and_a_set(world))
        wait(world, 1)
        assert finish(world, 1, spaces(world)[1].aget(1)) == "new"


def test_keys_get_their_event_if_a_proxy_turns_out_to_have_shards(monkeypatch):
    with World(0, False, replace(CALM, sharded=True)).running() as world:
        (_, there), member = spaces(world), world.members[0]
        warm_up(world)
        assert finish(world, 1, there.aget_or_load(1, loader(world, "old")))
        real = member.network.log

        async def held_up(*arguments):
            monkeypatch.setattr(member.network, "log", real)
            await world.scheduler.sleep(0.05)
            return await real(*arguments)

        monkeypatch.setattr(member.network, "log", held_up)
        monkeypatch.setattr(sender, "_parts_of", lambda items, sharded: [items])
        targets = [(Kind.KEY, "a", "1"), (Kind.CLEAR, "b", "")]
        assert finish(world, 0, member.node.writer.send(Budget(ASYNC, 0.5), targets))
        wait(world, 1)
        assert finish(world, 1, there.aget(1)) is None


def test_a_cancelled_invalidation_that_lands_late_ends_no_newer_variant(monkeypatch):
    with World(0, False, VARIED).running() as world:
        (_, there), real, sent = spaces(world), world.members[0].network.write, []

        async def cancelled(call, commit):
            sent.append(commit)
            raise Cancelled

        async def invalidate():
            with pytest.raises(Cancelled):
                await world.members[0].node.writer.send(Budget(ASYNC, 0.5), [(Kind.KEY, "a", "1")])

        warm_up(world)
        divert_next_write(world, monkeypatch, cancelled)
        finish(world, 0, invalidate())
        wait(world, 0.2)
        assert finish(world, 1, there.aset(1, "newer"))
        finish(world, 0, real(Budget(ASYNC, 0.5), sent[0]))
        wait(world, 1)
        assert finish(world, 1, there.aget(1)) == "newer"


def test_a_recheck_takes_no_fence_for_an_old_entry():
    with World(0, False, replace(CALM, sharded=True)).running() as world:
        (here, _), node, old = spaces(world), world.members[0].node, []
        assert finish(world, 0, here.ainvalidate(1))
        wait(world, 0.01)
        endings = endings_of(node.remote, node.log.witness.since(0))
        finish(world, 0, node.log.witness.mend(Budget(ASYNC, 0.5), endings, old.append))
        assert endings and not old
