"""All that a cached function does but its local hit, which is in the wrapper."""

import operator
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NoReturn

from tiered._api.decorators.annotations import ReturnType
from tiered._api.decorators.callables import Kind
from tiered._api.decorators.identity import Binding, Identifier
from tiered._api.decorators.names import Definition
from tiered._api.decorators.parameters import Call, Options, Parameters, several
from tiered._api.decorators.registry import Registry
from tiered._api.decorators.responses import ResponseWatch, responses_in
from tiered._api.decorators.streams import Stream
from tiered._base.interrupts import suppress_failure
from tiered._base.runtime import ASYNC, BLOCKING, Runtime, at_once
from tiered._core.context import note_read
from tiered._core.loads import LOADING, cannot_follow, depends_on
from tiered._core.local.tier import MISS
from tiered._core.space import MAX_TAGS, tag_texts
from tiered._core.targets import ANY_TAG, input_tag
from tiered._keys.alias import alias_of
from tiered._keys.exact import NoIdentity
from tiered._keys.spelling import SHORT_INT, WHOLE
from tiered._keys.text import ExactKey, may_look_alike, plain_text

Flow = Coroutine[Any, Any, Any]
# Begins a read, given the arguments of `Namespace._load`.
Start = Callable[..., Any]


class _Unknown:
    """Stands for an argument that the key does not tell. Any use of it raises."""

    def __getattribute__(self, *_: object) -> NoReturn:
        raise LookupError

    __repr__ = __bool__ = __eq__ = __hash__ = __getattribute__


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
        self.stream = partial(Stream, self)
        # Called first, since even a call that goes around the cache depends on the `vary_by`.
        self.note_read = partial(note_read, space)
        self.identifier = identifier = Identifier(parameters, options, registry.keys)
        shape = identifier.shape
        self._required = shape if shape and shape.required and not parameters.exact else None
        # If the key is all that a miss needs: what follows an int, digits and a word in a name.
        self.suffixes: list[str | None] = []
        if identifier.is_plain and not (options.tags or parameters.left_out):
            for key in (7, "7", "a") if options.key or parameters.single else ():
                name, texts = identifier.identify(self.call(), [(key, self.call())], "")
                self.suffixes.append(name[1:] if texts == [str(key)] else None)
        self.return_type = ReturnType(function, partial(registry.declare, definition))
        self._watch = ResponseWatch(space, self.runtime, parameters.label, options.unless)

    def rejects(self, key: Any) -> bool:
        """Asks the Bloom filter early, for a plain key. `load` gives the same answer for any."""
        space, definition = self.space, self.definition
        if definition.replaced or definition.may_differ or space.varies:
            return False
        text = plain_text(key, self.parameters.exact)
        return text is not None and bool(space.rejects(text))

    def load_word(self, memo_key: Any, call: Call, key: Any) -> Flow | None:
        """`load`, with a short cut for an int or a word."""
        definition, space, suffix = self.definition, self.space, None
        if type(key) is int and -SHORT_INT < key < SHORT_INT:
            suffix = self.suffixes[0]
        elif type(key) is str and key.isalnum() and key.isascii() and len(key) <= WHOLE:
            if key.isdigit():
                suffix = self.suffixes[1]
            elif not may_look_alike(key):
                suffix = self.suffixes[2]
        is_changing = definition.replaced or definition.may_differ or self.return_type.pending
        if suffix is None or is_changing or (suffix and space.taggers):
            return self.load(memo_key, call, key)
        name, tags = f"{key}{suffix}", (input_tag(space.name, key),) if suffix else None
        unless = self.options.unless
        flow: Flow = self.namespace._load(self.runtime, name, memo_key, key, call, tags, unless)
        return flow

    def load(
        self,
        memo_key: Any,
        call: Call,
        key: Any,
        bindings: Sequence[Binding] = (),
        start: Start | None = None,
    ) -> Flow | None:
        """After the wrapper's lookup has missed. None means that the call goes around the cache."""
        space, definition, bindings = self.space, self.definition, bindings or [(key, call)]
        if definition.replaced:
            return self.go_around(call)
        form = self.registry.form_of(definition) if definition.may_differ else ""
        try:
            name, texts = self.identifier.identify(call, bindings, form)
        except NoIdentity as error:
            self.report_uncached(f"{error}. Use key= or ignore= to say what identifies a call")
            cannot_follow()
            return None
        if memo_key is None or alias_of(key) is None:
            memo_key = (str, name)
            if not start and (value := space.local.hit(memo_key)) is not MISS:
                return at_once(value)
        if self.return_type.pending:
            self.return_type.settle()
        if len(texts) > 1 and space.guard and space.guard.excludes(texts[0]):
            return self.go_around(call)  # The filter may have been given an equal key.
        if self._required:
            texts.append(self._required.required_text(key))
        tags = self._tags(bindings) if self.options.tags else None
        if texts != [name]:
            if tags is None:
                tags = space.decorators_tags(key) if space.taggers else ()
            tags += tuple([input_tag(space.name, text) for text in texts if text != name])
        start = start or self.namespace._load
        if self.parameters.left_out and (responses := responses_in(call)):
            begin = partial(start, self.runtime, name, memo_key, key, tags=tags)
            return self._watch.read(responses, call, begin)
        return start(self.runtime, name, memo_key, key, call, tags, self.options.unless)  # type: ignore[no-any-return]

    def load_call(self, memo_key: Any, call: Call, start: Start | None = None) -> Flow | None:
        """`load`, where the wrapper has not bound the arguments."""
        self.note_read()
        identifier = self.identifier
        found = identifier.bindings(call)
        if not all(identifier.hooks.condition(*each.args, **each.keywords) for each in found):
            return self.go_around(call)
        if not (bindings := identifier.keyed(call, found)):
            self.report_uncached(
                "it is unclear which parameters its arguments are for. Put the cache below the "
                "other decorator"
            )
            return self.go_around(call)
        if found:  # The memo key left out the arguments at the positions of ignored parameters.
            in_place = all(map(operator.is_, found[0].args, call.args))
            is_exact = in_place and len(found) == 1 and not self.parameters.sentinels
        else:
            self.registry.keys.shape, is_exact = None, not call.keywords
        return self.load(memo_key if is_exact else None, call, bindings[0][0], bindings, start)

    def go_around(self, call: Call) -> Flow | None:
        """Always None. A loader depends on an uncached call as it would on the call's entry."""
        space, identifier = self.space, self.identifier
        if LOADING.get():
            # What a call with no key can be invalidated by.
            texts, tags = [""], (ANY_TAG,) if self.options.tags else tuple[str, ...]()
            with suppress_failure():
                bindings = identifier.keyed(call, identifier.bindings(call))
                key, texts = bindings[0][0], identifier.texts(call)
                texts += [self._required.required_text(key)] if self._required else []
                tags = self._tags(bindings) if self.options.tags else space.decorators_tags(key)
            if space.settings.tags:  # They would need the result.
                tags += (ANY_TAG,)
            depends_on(self.namespace._node.spaces, [*tags, *space.as_inputs(texts)])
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

    def tags_of(self, key: Any) -> tuple[str, ...]:
        """For the namespace's own calls. If the key does not tell them, any tag ends its entry."""
        parameters, shape = self.parameters, self.identifier.shape
        with suppress_failure():
            is_known = not parameters.variadic and type(key) is not ExactKey
            known = dict(shape.items(key)) if shape and is_known else {}
            arguments = [known.get(each.name, _Unknown()) for each in parameters.all]
            return _texts_of(self.identifier.hooks.tags_in_order(*arguments))
        return (ANY_TAG,)

    def _tags(self, bindings: Sequence[Binding]) -> tuple[str, ...]:
        hook, texts = self.identifier.hooks.tags, tuple[str, ...]()
        for _, bound in bindings:
            tags = self.options.tags
            tags = hook(*bound.args, **bound.keywords) if callable(tags) else tags
            try:
                texts += _texts_of(tags)
            except TypeError as error:
                label = self.parameters.label
                raise TypeError(f"tags= of {label} gave a bad tag: {error}") from None
        return texts


def _texts_of(tags: Any) -> tuple[str, ...]:
    if not (tags is None or isinstance(tags, tuple | list)):
        tags = [*several(tags, MAX_TAGS + 1)]
    return tag_texts(tags)
