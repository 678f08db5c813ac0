"""The identity of a call: the name of its entry, and the key texts that invalidate it.

The name is the text of the call's key. Where the function can tell apart calls that have one key,
as with 7 and "7" or two orders of `**kwargs`, the difference is the call's *form*, and a digest of
that follows the text. Invalidating the text ends the entries of all its forms.

Changing a text or a form renames entries in Redis.
"""

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from tiered._api.decorators.annotations import admits_several_types
from tiered._api.decorators.bindings import Binder
from tiered._api.decorators.methods import check_receiver
from tiered._api.decorators.parameters import Call, Options, Parameters
from tiered._api.decorators.shape import KeyShape, NamespaceKeys
from tiered._api.decorators.wrappers import make_hooks
from tiered._base.interrupts import reraise_interrupt
from tiered._base.secrets import Secret, is_secret, shows
from tiered._core.context import SEPARATOR
from tiered._keys.exact import EqualKeys, plain_text
from tiered._keys.forms import form_of, has_attributes, looks_alike
from tiered._keys.spelling import digest_of
from tiered._keys.text import ExactKey


@functools.lru_cache(maxsize=256)
def suffix_of(form: str) -> str:
    return SEPARATOR + digest_of(form) if form else ""


class Identifier:
    """Identifies the calls of one function."""

    def __init__(
        self, function: Any, parameters: Parameters, options: Options, keys: NamespaceKeys
    ) -> None:
        self._function = function
        self._parameters = parameters
        self._keys = keys
        self._equal = EqualKeys()
        self.exact = keys.exact
        self.hooks = make_hooks(parameters, options)
        self._binder = Binder(parameters)
        # Whether a call can be cached without knowing which argument is which.
        self._needs_no_binding = not (options.ignore or options.key or options.condition) and (
            options.tags is None or options.has_fixed_tags
        )
        self._shape = shape = None if options.key else KeyShape(parameters)
        keyed = parameters.keyed if shape and not self.exact else []
        # The parameters for which 7 and "7" are different arguments.
        self._mixed = {each.name for each in keyed if admits_several_types(each, function)}
        keywords = bool(shape and shape.has_keywords)
        self.has_secrets = self.exact and (
            any(each.kind is each.VAR_KEYWORD or is_secret(each.name) for each in parameters.all)
        )
        # Whether a call whose key is an int or a string may have a form.
        self.has_forms = bool(self._mixed) or keywords or parameters.relayed
        self.is_strict = self.exact or bool(self._mixed)
        # Whether a key that has a `plain_text` needs no closer look.
        self.is_plain = not (
            keywords or parameters.relayed or self.has_secrets or options.by_receiver
        )
        # For plain keys, by which of their items are strings that read like numbers.
        self._suffixes: dict[object, str] = {}
        self._by_receiver = options.by_receiver
        required = shape.required if shape and not self.exact else []
        self.required = itemgetter(*required) if required else None

    def identify(self, key: Any, call: Call, bound: Call, form: str) -> tuple[str, Sequence[str]]:
        """The entry's name, and the texts that invalidate it, with the key's own first.

        `bound` is the call as the signature takes it. `form` is what the caller knows of the form.
        Raises TypeError if the arguments make no key, and `NoIdentity` if they make no form.
        """
        if self.is_plain and not form and (text := plain_text(key, self.exact)):
            if not self._mixed:
                return text, (text,)
            alike = tuple(map(looks_alike, key)) if type(key) is tuple else looks_alike(key)
            if (suffix := self._suffixes.get(alike)) is None:
                suffix = self._suffixes[alike] = suffix_of(self._key_form(key))
            return text + suffix, (text,)
        concealed, texts, hidden_state = self._spell(key, bound)
        if hidden_state:
            form += self._keys.exact_keys.whole_text(concealed)
        if self._by_receiver:
            form += self._keys.exact_keys.state_text(bound.args[0])
        if not self.exact:
            form += self._key_form(key)
        if self._shape and self._parameters.relayed:
            form += self._binder.form(call)
        elif self._shape and self._shape.has_keywords and key[-1]:
            given = [*call.keywords][-len(key[-1]) :]
            form += "" if given == sorted(given) else str(given)
        return texts[0] + suffix_of(form), texts

    def digits_suffix(self) -> str:
        """What follows the text in the name of any key of digits, as URLs give them."""
        return suffix_of(self._key_form("7")) if self._mixed else ""

    def required_text(self, key: Any) -> str:
        """The key without its optional arguments, by which an older release may invalidate it."""
        assert self.required
        assert self._shape
        return self._keys.spell(self.required(key) if self._shape.fits(key) else key)

    def bindings(self, call: Call) -> list[Call]:
        """Of several, only those that give a key: a session cannot have been meant for an id."""
        found = self._binder.bindings(call) if self._parameters.relayed else [call]
        return found if len(found) < 2 else list(filter(self._gives_key, found)) or found[:1]

    def unbound_key(self, call: Call) -> list[Any]:
        """The key of a call that has no binding, if the options allow one."""
        return [self._binder.unbound_key(call)] if self._needs_no_binding else []

    def texts(self, call: Call) -> list[str]:
        """What `invalidate` sends for a call."""
        texts: list[str] = []
        for key, bound in self._helper_keys(call):
            texts += self._spell(key, bound)[1]
            if self.has_secrets and not self._shape:  # Another call's secret may show in this key.
                texts.append(self._keys.spell(Secret(key)))
        return texts

    def public_key(self, call: Call) -> Any:
        key, bound = self._helper_keys(call)[0]
        text = self._spell(key, bound)[1][0]
        return ExactKey(text) if self.exact else key

    def _spell(self, key: Any, bound: Call) -> tuple[Any, list[str], bool]:
        """The key with its secrets marked, its texts, and whether it holds state that they omit."""
        concealed = self._conceal(key, bound) if self.has_secrets else key
        try:
            if not self.exact:
                return key, [plain_text(key, False) or self._keys.spell(key)], has_attributes(key)
            text, hidden_state = self._keys.exact_keys.text_and_omission(concealed)
        except TypeError as error:
            raise TypeError(self._explain(key, error)) from None
        # Equal arguments, such as 7 and 7.0, are invalidated together.
        alone = type(concealed) in (int, str) and "#" not in text
        equal = text if alone else self._equal.text(concealed)
        return concealed, [text] if equal == text else [text, equal], hidden_state

    def _key_form(self, key: Any) -> str:
        shape = self._shape
        if shape and self._mixed and shape.fits(key):
            forms = [form_of(item, mixed=at in self._mixed) for at, _, item in shape.items(key)]
            return repr(forms) if any(forms) else ""
        return form_of(key, mixed=bool(self._mixed))

    def _gives_key(self, bound: Call) -> bool:
        try:
            self._spell(self.hooks.key(*bound.args, **bound.keywords), bound)
        except Exception as error:  # `key=` may fail in any way on the wrong argument.
            reraise_interrupt(error)
            return False
        return True

    def _helper_keys(self, call: Call) -> list[tuple[Any, Call]]:
        """Each key that a call of `invalidate`, `refresh` or `key` may mean, with its binding."""
        bindings = self.bindings(call)
        if not bindings and self._needs_no_binding:
            return [(self._binder.unbound_key(call), call)]
        if self._parameters.may_lack_receiver and bindings and call.args:
            check_receiver(call.args[0], self._function)
        # With no binding, Python says what is wrong with the call.
        return [(self.hooks.key(*each.args, **each.keywords), each) for each in bindings or [call]]

    def _conceal(self, key: Any, bound: Call) -> Any:
        if self._shape:
            return self._shape.conceal(key)
        given = self.hooks.values(*bound.args, **bound.keywords) | bound.keywords
        secrets = [value for name, value in given.items() if is_secret(name)]
        return Secret(key) if any(shows(key, each) for each in secrets) else key

    def _explain(self, key: Any, error: TypeError) -> str:
        """Names the argument that cannot be part of a key."""
        label, shape = self._parameters.label, self._shape
        if shape is None:
            return f"key= of {label} returned what cannot be a key: {error}"
        for owner, name, item in shape.items(key) if shape.single or shape.fits(key) else ():
            try:
                self._keys.spell(item)
            except TypeError as cause:
                ignore = f", or ignore=[{name!r}] if the result never depends on it"
                return (
                    f"the argument {name!r} of {label} cannot be part of a key: {cause}. "
                    f"Use key= to say what identifies a call{ignore if name == owner else ''}"
                )
        return f"the arguments of {label} cannot be a key: {error}. Use key="
