"""All that a cached function does but its local hit, which is in the wrapper."""

import operator
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from tiered._api.decorators.annotations import ReturnType
from tiered._api.decorators.identity import Identifier
from tiered._api.decorators.names import Definition
from tiered._api.decorators.parameters import Call, Kind, Options, Parameters
from tiered._api.decorators.registry import Registry
from tiered._api.decorators.responses import ResponseWatch, responses_in
from tiered._api.decorators.tags import texts_of
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, at_once
from tiered._core.local.tier import MISS
from tiered._core.targets import input_tag
from tiered._keys.alias import alias_of
from tiered._keys.exact import NoIdentity, plain_text
from tiered._keys.forms import may_look_alike
from tiered._keys.spelling import SHORT_INT, WHOLE

Flow = Coroutine[Any, Any, Any]
# Begins a read, given the arguments of `Namespace._load`.
Start = Callable[..., Any]


class CachedFunction:
    """The generated wrapper calls into this, and runs the flow that it gets."""

    def __init__(
        self,
        definition: Definition,
        parameters: Parameters,
        options: Options,
        namespace: Any,
        registry: Registry,
        kind: Kind,
    ) -> None:
        self.definition = definition
        self.function = function = definition.function
        self.parameters = parameters
        self.options = options
        self.namespace = namespace
        self.space = space = namespace._space
        self.registry = registry
        self.kind = kind
        self.runtime: Runtime = ASYNC if kind.is_async else BLOCKING
        self.call = partial(partial, function)
        self.identifier = Identifier(function, parameters, options, registry.keys)
        # Whether a call's identity is all that a miss has to work out.
        self.is_simple = self.identifier.is_plain and not (
            options.tags or parameters.left_out or self.identifier.required
        )
        self._digits_suffix = self.identifier.digits_suffix() if self.is_simple else ""
        self.return_type = ReturnType(function, partial(registry.declare, definition))
        # The namespace refers to it weakly, so as not to keep the function alive.
        self.tagger: Callable[[Any], tuple[str, ...]] | None = None
        self._watch = ResponseWatch(space, self.runtime, parameters.label, options.unless)

    def rejects(self, key: Any) -> bool:
        """Asks the Bloom filter early, for a plain key. `load` gives the same answer for any."""
        space, definition = self.space, self.definition
        if definition.replaced or definition.may_differ or space.varies:
            return False
        text = plain_text(key, self.identifier.exact)
        return text is not None and bool(space.rejects(text))

    def load_word(self, memo_key: Any, key: Any, call: Call, tags: None) -> Flow | None:
        """`load` for a function that `is_simple`, with a short cut for an int or a word."""
        definition, kind = self.definition, type(key)
        if definition.replaced or definition.may_differ or self.return_type.pending:
            return self.load(memo_key, key, call, tags)
        space, name, given = self.space, key, None
        if kind is int and -SHORT_INT < key < SHORT_INT:
            name = str(key)
        elif kind is not str or not (key.isalnum() and key.isascii() and len(key) <= WHOLE):
            return self.load(memo_key, key, call, tags)
        elif self._digits_suffix and key.isdigit() and not space.taggers:
            name, given = key + self._digits_suffix, (input_tag(space.name, key),)
        elif self.identifier.is_strict and may_look_alike(key):
            return self.load(memo_key, key, call, tags)
        unless = self.options.unless
        flow: Flow = self.namespace._load(self.runtime, name, memo_key, key, call, given, unless)
        return flow

    def load(
        self,
        memo_key: Any,
        key: Any,
        call: Call,
        tags: Any,
        bound: Call | None = None,
        other_keys: Sequence[tuple[Any, Call]] = (),
        start: Start | None = None,
    ) -> Flow | None:
        """After the wrapper's lookup has missed. None means that the call goes around the cache.

        `bound` is the call's first binding, and `other_keys` come from its further ones.
        """
        identifier, space, definition = self.identifier, self.space, self.definition
        if definition.replaced:
            return None
        form = self.registry.form_of(definition) if definition.may_differ else ""
        try:
            if other_keys:  # Any binding may be the true one, so the entry stands for them all.
                others = [identifier.identify(k, call, b, "") for k, b in other_keys]
                form += repr([name for name, _ in others])
            name, texts = identifier.identify(key, call, bound or call, form)
        except NoIdentity as error:
            self.report_uncached(f"{error}. Use key= or ignore= to say what identifies a call")
            return None
        if memo_key is None or alias_of(key) is None:
            memo_key = (str, name)
            if not start and (value := space.local.hit(memo_key)) is not MISS:
                return at_once(value)
        if self.return_type.pending:
            self.return_type.settle()
        tags = self._tag_texts(tags) if self.options.tags else None
        responses = self.parameters.left_out and responses_in(call)
        if len(texts) > 1 and space.guard and space.guard.excludes(texts[0]):
            return None  # The filter may have been given an equal key.
        for (_, more), (_, binding) in zip(others, other_keys, strict=True) if other_keys else ():
            texts = [*texts, *more]
            if tags is not None:
                tags += self._tag_texts(identifier.hooks.tags(*binding.args, **binding.keywords))
        if identifier.required:
            texts = [*texts, identifier.required_text(key)]
        if len(texts) > 1 or name != texts[0]:
            if tags is None:
                tags = space.decorators_tags(key) if space.taggers else ()
            for text in texts:
                if text != name:
                    tags += (input_tag(space.name, text),)
        start = start or self.namespace._load
        if responses:
            begin = partial(start, self.runtime, name, memo_key, key, tags=tags)
            return self._watch.read(responses, call, begin)
        return start(self.runtime, name, memo_key, key, call, tags, self.options.unless)  # type: ignore[no-any-return]

    def load_call(self, memo_key: Any, call: Call, start: Start | None = None) -> Flow | None:
        """`load`, where the wrapper has not bound the arguments."""
        hooks = self.identifier.hooks
        if bindings := self.identifier.bindings(call):
            if not all(hooks.condition(*each.args, **each.keywords) for each in bindings):
                return None
            (key, bound), *others = [(hooks.key(*b.args, **b.keywords), b) for b in bindings]
            tags = hooks.tags(*bound.args, **bound.keywords)
            # The memo key left out the arguments at the positions of ignored parameters.
            in_place = all(map(operator.is_, bound.args, call.args))
            exact = in_place and not others and not self.parameters.sentinels
            return self.load(memo_key if exact else None, key, call, tags, bound, others, start)
        for key in self.identifier.unbound_key(call):
            self.registry.keys.shape = None
            fixed = self.options.tags() if self.options.tags else None
            return self.load(None if call.keywords else memo_key, key, call, fixed, None, (), start)
        self.report_uncached(
            "it is unclear which parameters its arguments are for. Put the cache below the other "
            "decorator"
        )
        return None

    async def refresh(self, call: Call) -> Any:
        texts = self.identifier.texts(call)

        async def start(runtime: Runtime, name: str, *how: Any, **more: Any) -> Any:
            if others := set(texts) - {name}:
                await self.namespace._invalidate(runtime, others)
            return await self.namespace._refresh(runtime, name, *how, **more)

        if flow := self.load_call(None, call, start):
            return await flow
        await self.namespace._invalidate(self.runtime, texts)
        return await self.runtime.run(call)

    def invalidate(self, call: Call) -> Flow:
        flow: Flow = self.namespace._invalidate(self.runtime, self.identifier.texts(call))
        return flow

    def report_uncached(self, reason: str) -> None:
        self.space.counters.uncacheable += 1
        message = f"a call of {self.parameters.label} was not cached: {reason}"
        self.space.report_once("uncacheable", message)

    def _tag_texts(self, tags: Any) -> tuple[str, ...]:
        try:
            return texts_of(tags)
        except TypeError as error:
            raise TypeError(f"tags= of {self.parameters.label} gave a bad tag: {error}") from None
