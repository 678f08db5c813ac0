"""What the application does: bursts of calls around one key, some of them cancelled."""

from contextlib import contextmanager, suppress
from functools import partial

from tiered._api.blocks import _Transaction as Engine
from tiered._base.runtime import ASYNC
from tiered._core.local.tier import MISS
from tiered._keys.alias import alias_of
from tiered._store.events import Kind

from .history import REBUILD, Answer, Call, Invalidation
from .origin import DECLARED, TAGS
from .plan import VARIANT

READS = ("lookup",) * 5 + ("load",) * 4 + ("fresh", "get", "peek", "many", "many")
WRITES = ("invalidate",) * 4 + ("set", "set", "tags", "tags", "clear", "clear_absent", "several")
WRITES += ("delete",)


class Block:
    """A database transaction."""

    def __init__(self, engine, snapshot):
        self.engine = engine
        self.snapshot = snapshot
        self.targets = []

    @property
    def writing(self):
        return self.engine.writing


class Client:
    """One thread or task of the application."""

    def __init__(self, world, member, space, key):
        self.world = world
        self.scheduler = world.scheduler
        self.chance = world.chance
        self.member = member
        self.space = space
        self.namespace = member.namespace(space)
        self.key = key
        self.block = None
        self.variant = self.chance.randrange(2)

    async def act(self):
        share = self.chance.random()
        if share < 0.62:
            await self.read()
            return
        if share < 0.86:
            await self.write()
        elif share < 0.92:
            await self.transact()
        elif share < 0.95:
            await self.refresh()
        elif share < 0.97 and self.namespace.settings.bloom:
            await self.rebuild()
        else:
            await self.catch_up()
        if self.chance.random() < 0.6:
            await self.read()

    async def read(self, kind=None, *, inside=None):
        kind = kind or self.chance.choice(READS)
        namespace, key = self.namespace, self.key
        with self._call(kind, self._some_keys() if kind == "many" else [key]) as call:
            if inside:
                awaited = "soft_timeout" in self.world.plan.spaces[inside.call.space]
                call.nested = True
                call.fresh = inside.call.fresh or (inside.detached and not awaited)
                inside.reads.append(call)
            variant = "" if call.variant is None else f"%@{call.variant}"
            entry = namespace._space.local.peek(f"{key}{variant}")
            call.held = entry is not None and not (entry.gone() or entry.context)
            if kind == "many":
                values = await namespace.aget_many(call.keys, self._loader(call))
                call.answers = [Answer(key, values.get(key)) for key in call.keys]
            elif kind in ("lookup", "fresh", "peek"):
                call.fresh |= kind == "fresh"
                loader = None if kind == "peek" else partial(_one, self._loader(call))
                found = await namespace.alookup(key, loader, fresh=kind == "fresh")
                if found.source:
                    call.answers = [Answer(key, found.value, found.source, found.stale)]
            elif kind == "get":
                call.unexpired = True
                if (value := await namespace.aget(key, MISS)) is not MISS:
                    call.answers = [Answer(key, value)]
            else:  # As a decorated function does it, which may declare tags.
                if (value := namespace._space.local.hit(alias_of(key))) is MISS:
                    value = await namespace._load(ASYNC, *self._how_to_load(call))
                call.answers = [Answer(key, value)]

    async def refresh(self):
        with self._call("refresh", [self.key]) as call:
            call.fresh, call.budgets = True, 2
            self._note(call, [(Kind.KEY, self.space, str(self.key))])
            value = await self.namespace._refresh(ASYNC, *self._how_to_load(call))
            call.answers = [Answer(self.key, value)]

    async def write(self, kind=None):
        chance, namespace, space = self.chance, self.namespace, self.space
        below = chr(ord(space) + 1)
        if below in self.world.plan.spaces and not (namespace.settings.follow_reads or self.block):
            await Client(self.world, self.member, below, self.key).write("invalidate")
            kind = "invalidate"
        kind = kind or chance.choice(WRITES)
        keys = self._some_keys() if kind == "several" else [self.key]
        present = kind == "clear_absent" or chance.random() < 0.8
        if kind != "tags" and not self.block:
            self.world.origin.commit(space, self.key, present=present)
            if chance.random() < 0.2:
                await self.scheduler.sleep(0.01 * chance.random())
        if kind == "tags":
            keys = chance.sample(TAGS, chance.choice((1, 2)))
            targets = [(Kind.TAG, "", tag) for tag in keys]
        elif kind.startswith("clear"):
            keys, targets = [], [(Kind.CLEAR if kind == "clear" else Kind.CLEAR_ABSENT, space, "")]
        else:
            targets = [(Kind.KEY, space, str(key)) for key in keys]
        with self._call(kind, keys) as call:
            if self.block:
                self.block.targets += targets
            else:
                self._note(call, targets)
            if kind == "set":
                tags = (DECLARED,) if chance.random() < 0.3 else ()
                source, value = self.world.origin.source(
                    call, self.key, not present, tags, call.start
                )
                source.uncommitted = self.block is not None
                self.world.say(f"{call} writes {value}")
                call.result = await namespace.aset(self.key, value, tags=tags)
            elif kind == "delete":
                await namespace.adelete(self.key)
            elif kind == "tags":
                call.result = await self.member.cache.ainvalidate_tags(*keys)
            elif keys:
                call.result = await namespace.ainvalidate_many(keys)
            else:
                call.result = await namespace.aclear(absent_only=kind == "clear_absent")

    async def transact(self):
        """As `cache.transaction()`, or as the SQL integrations, which begin by only reading."""
        chance, node = self.chance, self.member.node
        reading = chance.random() < 0.6
        engine = Engine(node.spaces, writing=not reading)
        block = self.block = Block(engine, self.scheduler.stamp() if reading else None)
        self.world.say(f"{self.member} begins a {'snapshot' if reading else 'transaction'}")
        try:
            for _ in range(chance.randint(1, 4)):
                await self.scheduler.sleep(chance.choice((0.003, 0.03, 0.3)) * chance.random())
                if chance.random() < 0.7:
                    await self.read()
                else:
                    engine.writing = True
                    await self.write()
            if (Kind.KEY, self.space, str(self.key)) in block.targets:
                self.world.origin.commit(self.space, self.key, present=chance.random() < 0.8)
                await self.scheduler.sleep(0.003 * chance.random())
        finally:
            self.block = None
            with self._call("commit", []) as call:
                self._note(call, list(dict.fromkeys(block.targets)))
                call.result = await node.writer.commit(engine, node.remote.budget(ASYNC))

    async def catch_up(self):
        with self._call("catch_up", []) as call:
            call.result = await self.member.cache.acatch_up()

    async def rebuild(self):
        self.world.origin.commit(self.space, self.key, present=True)
        with self._call("rebuild", []) as call:
            self._note(call, [(REBUILD, self.space, "")])
            call.result = await self.namespace.bloom.arebuild()

    def _some_keys(self):
        others = [key for key in range(self.world.plan.keys) if key != self.key]
        return self.chance.sample([self.key, *others[:3]], min(len(others) + 1, 3))

    def _how_to_load(self, call):
        key = self.key
        tags = (DECLARED,) if self.chance.random() < 0.4 else ()
        loader = partial(_one, self._loader(call, tags), key)
        return str(key), alias_of(key), key, loader, tags

    def _loader(self, call, tags=()):
        world, block = self.world, self.block

        def load(keys):
            detached = self.scheduler.task.call is not call
            inner = None
            below = chr(ord(self.space) + 1)
            if below in world.plan.spaces and self.chance.random() < 0.6:
                client = Client(world, self.member, below, self.key)
                client.block, client.variant = None if detached else block, self.variant

                def inner(load):
                    return client.read(inside=load)

            return world.origin.load(call, keys, tags, None if detached else block, detached, inner)

        return load

    def _note(self, call, targets):
        self.world.history.invalidations += [Invalidation(call, target) for target in targets]

    @contextmanager
    def _call(self, kind, keys):
        world, task = self.world, self.scheduler.task
        call = Call(kind, self.member.index, self.space, keys, self.scheduler.stamp())
        VARIANT.set(self.variant)
        call.context = self.variant
        if "vary_by" in world.plan.spaces[self.space]:
            call.variant = self.variant
        if self.block:
            call.in_transaction = True
            touched = self.block.targets
            call.touched = [key for key in keys if (Kind.KEY, self.space, str(key)) in touched]
        world.history.calls.append(call)
        outer, task.call = task.call, call
        if world.tracing:
            world.say(f"{call} begins")
        with suppress(Exception):  # The checker judges it.
            try:
                yield call
            except BaseException as error:
                call.error = error
                raise
            finally:
                task.call, call.end = outer, self.scheduler.stamp()
                if world.tracing:
                    outcome = call.error or [tuple(each) for each in call.answers] or call.result
                    world.say(f"{call} ends: {outcome!r}")


async def _one(load, key):
    return (await load([key]))[key]
