"""What Django and its REST framework return. test_values_django.py runs this in a process."""

import asyncio
import copy
import pickle
import sys
from contextlib import contextmanager
from decimal import Decimal

import django
import pytest
from django.apps import AppConfig
from django.conf import settings
from django.db import connection, models
from django.db.models import Count, Prefetch
from django.http import JsonResponse
from django.test.utils import CaptureQueriesContext
from django.utils import translation
from django.utils.functional import lazy
from django.utils.html import conditional_escape
from django.utils.safestring import SafeString, mark_safe
from django.utils.text import capfirst, format_lazy, slugify
from django.utils.translation import gettext_lazy, ngettext_lazy, pgettext_lazy
from value_samples import Route, check_round_trip, coder_for, copies

from tiered import Cache, EncodeError, SignedPickle, register_type
from tiered._rig import RedisServer
from tiered._values.coder import Unreadable
from tiered._values.fallback import Fallback
from tiered._values.format import Converted


class App(AppConfig):
    path = "."


settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=[App("shop", sys.modules[__name__])],
    DEFAULT_AUTO_FIELD="django.db.models.AutoField",
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
)
django.setup()

from rest_framework import serializers  # noqa: E402

SIGNED = SignedPickle("secret")


class Shop(models.Model):
    class Meta:
        abstract = True
        app_label = "shop"


class Author(Shop):
    name = models.CharField(max_length=20)


class Profile(Shop):
    author = models.OneToOneField(Author, models.CASCADE)
    photo = models.FileField()


class Tag(Shop):
    pass


class Book(Shop):
    class Cover(models.TextChoices):
        HARD = "hard"

    author = models.ForeignKey(Author, models.CASCADE)
    tags = models.ManyToManyField(Tag)
    price = models.DecimalField(max_digits=5, decimal_places=2)
    added = models.DateTimeField(auto_now_add=True)
    details = models.JSONField(default=dict)
    cover = models.CharField(max_length=4, choices=Cover, default=Cover.HARD)


@pytest.fixture(scope="module", autouse=True)
def stock():
    with connection.schema_editor() as editor:
        for model in Author, Profile, Tag, Book:
            editor.create_model(model)
    author, tag = Author.objects.create(name="Ann"), Tag.objects.create()
    Profile.objects.create(author=author, photo="ann.png")
    for price in 1, 2, 3:
        Book.objects.create(author=author, price=price, details={"sizes": [1]}).tags.add(tag)


@contextmanager
def no_queries():
    with CaptureQueriesContext(connection) as queries:
        yield
    assert not queries.captured_queries


@pytest.mark.parametrize("hint", [None, Book, Book | None, models.Model])
def test_an_instance_is_the_same_and_each_callers_own(hint):
    book = Book.objects.get(pk=1)
    fields = copy.deepcopy(vars(book) | {"_state": None})
    with no_queries():
        for back in copies(book, hint):
            assert (type(back), vars(back) | {"_state": None}) == (Book, fields)
            assert (back._state.db, back._state.adding) == ("default", False)
            back.details["sizes"].clear()
            back.price, back._state.db = 0, "other"


def test_a_copy_can_be_saved_and_loads_what_was_deferred():
    (new, *_) = copies(Book(author_id=1, price=Decimal(9)))
    assert new._state.adding
    new.save()
    (back, *_) = copies(Book.objects.only("price").get(pk=new.pk))
    assert (back.cover, back.author.name) == ("hard", "Ann")
    assert back.delete()[0] == 1


def test_related_prefetched_and_annotated_parts_make_no_query():
    cheap = Prefetch("book_set", Book.objects.filter(price=1), to_attr="cheap")
    author = (
        Author.objects.select_related("profile")
        .prefetch_related("book_set__tags__book_set", cheap)
        .annotate(count=Count("book"))
        .get()
    )
    assert author.profile.photo.name == "ann.png"  # which leaves a FieldFile in the instance
    with no_queries():
        for back in copies(author, Author):
            assert back.profile.author is back
            assert back.profile.photo.instance is back.profile
            assert (back.count, back.book_set.count(), len(back.cheap)) == (3, 3, 1)
            for book in back.book_set.all():
                assert book.author is back
                assert book.details.pop("sizes") == [1]
                assert [len(tag.book_set.all()) for tag in book.tags.all()] == [3]


def test_a_prefetched_relation_can_be_queried_further_as_the_original_can():
    dear = Prefetch("book_set", Book.objects.filter(price__gt=1).order_by("-price"))
    none = Prefetch("book_set", Book.objects.filter(price=0))
    for model, lookup in (Author, "book_set"), (Author, dear), (Tag, dear), (Tag, none):
        original = model.objects.prefetch_related(lookup).get()
        expected = list(original.book_set.filter(price__lt=9))
        once, *_ = copies(original)
        for back in *copies(once), pickle.loads(pickle.dumps(once)), copy.deepcopy(once):
            assert list(back.book_set.all()) == list(back.book_set.filter(price__lt=9)) == expected


def test_instances_that_share_their_relations_are_stored_once():
    def size(count):
        author = Author(pk=1)
        author.books = [Book(pk=pk, author=author) for pk in range(count)]
        return coder_for().pack({book.pk: book for book in author.books})[3]

    assert size(1000) < 15 * size(100)


def test_a_long_chain_is_not_deep_nesting():
    first = last = Tag(pk=0)
    for pk in range(1, 2000):
        last.next = Tag(pk=pk)
        last = last.next
    for back in copies(first):
        assert back.next.next.pk == 2


def test_instances_in_sets_keys_and_types_of_the_users():
    class Shelf:
        def __init__(self, book):
            self.book, self.price = book, book.price

    register_type(Shelf, lambda shelf: shelf.book, Shelf)
    book = Book.objects.get(pk=1)
    for back in copies([{book}, {book: 1}, (book,)]):
        assert back == [{book}, {book: 1}, (book,)]
    for back in copies(Shelf(book)):
        assert (back.book, back.price, back.book.details.pop("sizes")) == (book, 1, [1])


def test_an_evaluated_queryset_is_a_list_for_everyone():
    books = Book.objects.order_by("pk")
    with no_queries(), pytest.raises(EncodeError, match=r"list\(queryset\)"):
        coder_for().pack(books)
    named, raw = books.values_list("pk", "details", named=True), Tag.objects.raw("SELECT 1 AS id")
    for queryset in books, books.values("price"), named, raw:
        rows = list(queryset)
        _, held, thaw, _ = coder_for(models.QuerySet[Book]).pack(queryset)
        assert type(thaw) is Converted
        for back in thaw(held), *copies(queryset):
            assert (type(back), back, type(back[0])) == (list, rows, type(rows[0]))


def pickled_copies(value):
    coder = coder_for(secrets=(b"secret",))
    payload, held, thaw, _ = coder.pack(value)
    assert payload[2] == Fallback.code
    return payload, [thaw(held), coder.unpack(payload)[0]]


def test_an_instance_with_an_attribute_of_any_class_is_pickled():
    author = Author.objects.prefetch_related("book_set").get()
    author.tracker, author._password = Route(author), "hunter2"
    with no_queries():
        payload, backs = pickled_copies(author)
        for back in *backs, *pickled_copies(backs[0])[1]:
            assert back.tracker.stops is back is back.book_set.all()[0].author
    assert b"hunter2" not in payload
    author.tracker.stops = Book.objects.all()
    with no_queries(), pytest.raises(EncodeError, match=r"list\(queryset\)"):
        pickled_copies(author)


@pytest.mark.skipif(django.VERSION < (6, 1), reason="fetch modes came with Django 6.1")
def test_a_copy_keeps_its_fetch_mode_and_its_peers():
    from django.core.exceptions import FieldFetchBlocked

    strict = Book.objects.fetch_mode(models.FETCH_RAISE).first()
    for back in *copies(strict), *(each.stops for each in pickled_copies(Route(strict))[1]):
        with pytest.raises(FieldFetchBlocked):
            _ = back.author
    books = Book.objects.fetch_mode(models.FETCH_PEERS)
    for first, second in copies([list(books.all()), list(books.all())]):
        with CaptureQueriesContext(connection) as queries:
            assert [book.author.name for book in first] == ["Ann"] * 3
        assert len(queries) == 1 and not Book.author.is_cached(second[0])


def test_a_response_is_stored_unless_it_sets_a_cookie():
    response = JsonResponse({"a": 1})
    assert [back.content for back in pickled_copies(response)[1]] == [response.content] * 2
    response.set_cookie("a", "1")
    with pytest.raises(EncodeError, match="sets a cookie"):
        pickled_copies(response)


def test_a_refusal_names_the_model_and_the_attribute():
    book = Book(pk=1)
    book.client = object()
    with pytest.raises(EncodeError, match=r"value<Book>\.client is of type object"):
        coder_for().pack([book])


@pytest.mark.filterwarnings("ignore:Model 'shop.shelf' was already registered")
@pytest.mark.parametrize("codec", [None, SIGNED])
@pytest.mark.parametrize("declared", [False, True])
def test_a_model_that_gains_a_field_is_a_miss(codec, declared):
    def release(**fields):
        model = globals()["Shelf"] = type("Shelf", (Shop,), {"__module__": __name__, **fields})
        return model, coder_for(model if declared else None, codec)

    model, coder = release()
    payload = coder.pack(model(pk=1))[0]
    model, coder = release()
    assert coder.unpack(payload)[0] == model(pk=1)
    with pytest.raises(Unreadable, match="other fields"):
        release(width=models.IntegerField())[1].unpack(payload)


def test_safe_strings_stay_safe_and_others_do_not():
    for back in copies([mark_safe("<b>"), "<b>"]):
        assert list(map(conditional_escape, back)) == ["<b>", "&lt;b&gt;"]
    check_round_trip(SafeString("<b>"), SafeString)


@pytest.mark.parametrize("codec", [None, SIGNED])
def test_a_translation_follows_its_readers_language(codec):
    texts = [
        gettext_lazy("Monday"),
        pgettext_lazy("alt. month", "May"),
        ngettext_lazy("%(num)d day", "%(num)d days", 2),
        format_lazy("{}: {price:.2f}", gettext_lazy("Monday"), price=1),
    ]
    if codec is None:  # pickle cannot name these functions
        texts += capfirst(gettext_lazy("noon")), mark_safe(gettext_lazy("May"))
    with translation.override("fr"):
        backs = list(copies(texts, None, codec))
    with translation.override("de"):
        for back in backs:
            assert str(back[0]) == "Montag"
            assert list(map(conditional_escape, back)) == list(map(conditional_escape, texts))


def test_other_lazy_strings_are_plain_or_refused():
    assert list(copies(lazy(str.upper, str)("a"))) == ["A"] * 6
    assert {type(back) for back in copies(format_lazy("{0.real}", 1))} == {str}
    for text in slugify(gettext_lazy("Monday")), ngettext_lazy("a", "b", "count"):
        with pytest.raises(EncodeError, match="one language"):
            coder_for().pack(text)


def test_a_planted_format_string_reads_no_attribute():
    payload = coder_for().pack(format_lazy("{0}-------", 1))[0]
    planted = coder_for().unpack(payload.replace(b"{0}-------", b"{0.real}--"))[0]
    with pytest.raises(ValueError, match="plain fields"):
        str(planted)


class BookSerializer(serializers.ModelSerializer):
    class Meta:
        model = Book
        fields = "__all__"
        depth = 1


@pytest.mark.parametrize("codec", [None, "json", SIGNED])
def test_serializer_data_is_plain_for_everyone(codec):
    one, many = BookSerializer(Book.objects.first()), BookSerializer(Book.objects.all(), many=True)
    for data, plain in (one.data, dict), (many.data, list):
        _, held, thaw, _ = coder_for(None, codec).pack(data)
        assert type(thaw) is Converted
        for back in thaw(held), *copies(data, None, codec):
            assert (type(back), back) == (plain, data)


def test_serializer_errors_keep_their_codes():
    serializer = BookSerializer(data={})
    assert not serializer.is_valid()
    for back in copies(serializer.errors):
        assert back["price"][0].code == "required"


@pytest.fixture(scope="module")
def nodes():
    patient = {"prefix": "shop", "redis_timeout": 10, "coherence_window": 10}
    with (
        RedisServer() as server,
        Cache(server.url, **patient) as a,
        Cache(server.url, **patient) as b,
    ):
        assert a.catch_up()
        assert b.catch_up()
        yield a, b


def never(*_):
    raise AssertionError("the loader ran")


@pytest.mark.parametrize("settings", [{}, {"copy": False}, {"tiers": "local"}, {"tiers": "redis"}])
def test_a_loaders_caller_gets_the_plain_form_too(nodes, request, settings):
    space = nodes[0].namespace(f"plain{request.node.callspec.id}", **settings)
    data = BookSerializer(Book.objects.first()).data

    async def load(key):
        return data

    results = [
        space.get_or_load(1, lambda key: data),
        space.get_or_load(1, never),
        space.lookup(2, lambda key: data).value,
        space.get_many([3], lambda keys: {3: data})[3],
        asyncio.run(space.aget_or_load(4, load)),
    ]
    assert [(type(result), result) for result in results] == [(dict, data)] * 5


def test_a_decorated_function_gives_instances_on_every_node_with_no_query(nodes):
    def shelf(author: int) -> models.QuerySet[Book]:
        books = Book.objects.filter(author=author).select_related("author")
        assert books
        return books

    here, there = (cache.namespace("shelves").cached(shelf) for cache in nodes)
    first = here(1)
    with no_queries():
        for books in first, here(1), there(1), there(1):
            assert (type(books), [book.author.name for book in books]) == (list, ["Ann"] * 3)
            books[0].author.name = "changed"


@pytest.mark.parametrize("codec", [None, "json", SIGNED])
def test_does_not_exist_is_an_absent_that_is_raised_again(nodes, request, codec):
    def find(pk: int):
        return Tag.objects.values_list("pk", flat=True).get(pk=pk)

    async def ask(space):
        return await space.aget_or_load(404, never)

    def error_of(call, *args):
        with pytest.raises(Tag.DoesNotExist, match="Tag matching query") as caught:
            call(*args)
        return caught.value

    spaces = [cache.namespace(f"tags{request.node.callspec.id}", codec=codec) for cache in nodes]
    functions = [space.cached(find) for space in spaces]
    errors = [error_of(functions[0], 404)]
    with no_queries():
        for space, function in zip(spaces * 2, functions * 2, strict=True):
            errors += error_of(function, 404), error_of(asyncio.run, ask(space))
            assert (space.get(404), space.get_many([404], never)) == (None, {})
    assert len(set(map(id, errors))) == len(errors)
    assert functions[0](1) == 1
    spaces[0].clear(absent_only=True)
    assert (spaces[0].get_or_load(404, str), spaces[0].get_or_load(1, never)) == ("404", 1)


def test_does_not_exist_lasts_for_absent_ttl(nodes):
    space = nodes[0].namespace("brief", absent_ttl=0)
    with pytest.raises(Tag.DoesNotExist):
        space.get_or_load(404, lambda pk: Tag.objects.get(pk=pk))
    assert space.get_or_load(404, str) == "404"


def test_a_password_that_was_just_set_is_not_stored_in_the_clear():
    from django.contrib.auth.base_user import AbstractBaseUser

    class Member(AbstractBaseUser):
        class Meta:
            app_label = "shop"

    member = Member(id=1)
    member.set_password("hunter2")
    coder = coder_for()
    payload = coder.pack(member)[0]
    assert b"hunter2" not in payload
    assert coder.unpack(payload)[0].password == member.password
    assert member._password == "hunter2"
