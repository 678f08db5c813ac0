"""The identity of a call: the name of its entry, and the key texts that invalidate it.

The name is the text of the call's key. Where the function can tell apart calls that have one key,
as with 7 and "7" or two orders of `**kwargs`, the difference is the call's *form*, and a digest of
that follows the text. Invalidating the text ends the entries of all its forms.

Changing a text or a form renames entries in Redis.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tiered._api.decorators.bindings import Binder
from tiered._api.decorators.methods import check_receiver
from tiered._api.decorators.parameters import Call, Options, Parameters
from tiered._api.decorators.shape import KeyShape, NamespaceKeys
from tiered._api.decorators.wrappers import make_hooks
from tiered._base.interrupts import suppress_failure
from tiered._base.secrets import Secret, is_secret, shows
from tiered._core.context import SEPARATOR
from tiered._keys.exact import Exact, equal_text, state_text, whole_text
from tiered._keys.forms import ANY_TYPE, form_of
from tiered._keys.spelling import digest_of
from tiered._keys.text import ExactKey, argument_text, plain_text

# A key that a call may have, and the call as the signature takes it then. See `bindings.py`.
Binding = tuple[Any, Call]


@functools.lru_cache(maxsize=256)
def _suffix(form: str) -> str:
    return SEPARATOR + digest_of(form)


class Identifier:
    """Identifies the calls of one function."""

    def __init__(self, parameters: Parameters, options: Options, keys: NamespaceKeys) -> None:
        self._parameters = parameters
        self._options = options
        self._keys = keys
        self._binder = Binder(parameters)
        self.hooks = make_hooks(parameters, options)
        self.shape = None if options.key else KeyShape(parameters)
        self._usual = tuple(
            ((str, usual),) if self.shape and name == self.shape.keywords else usual
            for name, usual in parameters.usual.items()
        )
        self.has_secrets = keys.exact and (
            any(each.kind is each.VAR_KEYWORD or is_secret(each.name) for each in parameters.all)
        )
        # Whether the key alone identifies a call.
        self.is_plain = not (
            (self.shape and self.shape.keywords)
            or (parameters.relayed or self.has_secrets or options.by_receiver)
        )

    def identify(self, call: Call, bindings: Sequence[Binding], form: str) -> tuple[str, list[str]]:
        """The entry's name, and the texts that invalidate it, with the key's own first.

        Any binding may be the true one, so the entry stands for them all. `form` is what the caller
        knows of the form. Raises TypeError if the arguments make no key, and `NoIdentity` if they
        make no form.
        """
        texts: list[str] = []
        for key, bound in bindings:
            if self.is_plain and (text := plain_text(key, self._keys.exact)):
                texts.append(text)
            else:
                spelled, detailed = self._spell(key, bound)
                texts += spelled
                form += "" if detailed is None else whole_text(detailed, self._keys.classes)
            if not self._keys.exact:
                form += self._key_form(key)
        if not self.is_plain:
            form += self._call_form(call, *bindings[0]) + (repr(texts) if bindings[1:] else "")
        return texts[0] + _suffix(form) if form else texts[0], texts

    def bindings(self, call: Call) -> list[Call]:
        """Of several, only those that give a key: a session cannot have been meant for an id."""
        found = self._binder.bindings(call) if self._parameters.relayed else [call]
        return found if len(found) < 2 else list(filter(self._gives_key, found)) or found[:1]

    def keyed(self, call: Call, bindings: list[Call]) -> list[Binding]:
        """Each with its key. A call with none has a key if no option refers to a parameter."""
        options = self._options
        if bindings or options.ignore or options.key or options.condition or callable(options.tags):
            return [(self.hooks.key(*each.args, **each.keywords), each) for each in bindings]
        return [(self._binder.unbound_key(call), call)]

    def texts(self, call: Call) -> list[str]:
        """What `invalidate` sends for a call."""
        texts: list[str] = []
        for key, bound in self._helper_keys(call):
            texts += self._spell(key, bound)[0]
            if self.has_secrets and not self.shape:  # Another call's secret may show in this key.
                texts.append(self._keys.spell(Secret(key)))
        return texts

    def public_key(self, call: Call) -> Any:
        key, bound = self._helper_keys(call)[0]
        text = self._spell(key, bound)[0][0]
        return ExactKey(text) if self._keys.exact else key

    def _helper_keys(self, call: Call) -> list[Binding]:
        """Each key that a call of `invalidate`, `refresh` or `key` may mean."""
        if (bindings := self.bindings(call)) and call.args:
            check_receiver(call.args[0], call.func, self._parameters.all)
        # With no binding, Python says what is wrong with the call.
        return self.keyed(call, bindings) or self.keyed(call, [call])

    def _gives_key(self, bound: Call) -> bool:
        with suppress_failure():  # `key=` may fail in any way on the wrong argument.
            return bool(self._spell(self.hooks.key(*bound.args, **bound.keywords), bound))
        return False

    def _spell(self, key: Any, bound: Call) -> tuple[list[str], Any]:
        """The key's texts. If they leave details out, also the key with its secrets marked."""
        concealed = self._conceal(key, bound) if self.has_secrets else key
        try:
            if not self._keys.exact:
                return [plain_text(key, False) or argument_text(key)], None
            exact = Exact(concealed, self._keys.classes)
        except TypeError as error:
            raise TypeError(self._explain(key, error)) from None
        # Equal arguments, such as 7 and 7.0, are invalidated together.
        alone = type(concealed) in (int, str) and "#" not in exact.text
        texts = [exact.text] if alone else [*{exact.text: None, equal_text(concealed): None}]
        return texts, concealed if exact.has_details else None

    def _key_form(self, key: Any) -> str:
        if (shape := self.shape) is None:
            return form_of(key, ANY_TYPE)
        if shape.single:
            return form_of(key, self._usual[0]) if self._usual[0] else form_of((key,), None)
        return form_of(key, shape.spread(self._usual, key))

    def _call_form(self, call: Call, key: Any, bound: Call) -> str:
        """What the function can see of a call beside its key."""
        form = state_text(bound.args[0], self._keys.classes) if self._options.by_receiver else ""
        if self.shape and self._parameters.relayed:
            return form + self._binder.form(call)
        given = (
            [*call.keywords][-len(key[-1]) :]
            if self.shape and self.shape.keywords and key[-1]
            else []
        )
        return form if given == sorted(given) else form + str(given)

    def _conceal(self, key: Any, bound: Call) -> Any:
        if self.shape:
            return self.shape.conceal(key)
        given = self.hooks.values(*bound.args, **bound.keywords) | bound.keywords
        secrets = [value for name, value in given.items() if is_secret(name)]
        return Secret(key) if any(shows(key, each) for each in secrets) else key

    def _explain(self, key: Any, error: TypeError) -> str:
        """Names the argument that cannot be part of a key."""
        label, shape = self._parameters.label, self.shape
        if shape is None:
            return f"key= of {label} returned what cannot be a key: {error}"
        for owner, given in shape.items(key):
            for name, item in given if owner == shape.keywords else [(owner, given)]:
                try:
                    self._keys.spell(item)
                except TypeError as cause:
                    ignore = f", or ignore=[{name!r}] if the result never depends on it"
                    return (
                        f"the argument {name!r} of {label} cannot be part of a key: {cause}. "
                        f"Use key= to say what identifies a call{ignore if name == owner else ''}"
                    )
        return f"the arguments of {label} cannot be a key: {error}. Use key="
