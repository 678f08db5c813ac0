"""SQLAlchemy's and SQLModel's instances and rows."""

import dataclasses
import gc
import tracemalloc

import pytest
import sqlalchemy as sa
import sqlmodel
from sqlalchemy import orm
from sqlalchemy.ext.associationproxy import association_proxy
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import Mapped, mapped_column, relationship
from value_samples import DataRow, Route, coder_for, copies

from tiered import EncodeError, SignedPickle
from tiered._values.coder import Unreadable
from tiered._values.format import Converted


class Base(orm.DeclarativeBase):
    pass


@dataclasses.dataclass
class Size:
    width: int
    height: int


class Author(Base):
    __tablename__ = "author"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str | None]
    notes = mapped_column(MutableDict.as_mutable(sa.JSON))
    books: Mapped[list["Book"]] = relationship(back_populates="author")
    by_title = relationship(
        "Book", collection_class=orm.attribute_keyed_dict("title"), viewonly=True
    )
    shelf = relationship("Book", lazy="dynamic", viewonly=True)
    titles = association_proxy("books", "title")


class Book(Base):
    __tablename__ = "book"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str]
    size: Mapped[Size] = orm.composite(mapped_column("width"), mapped_column("height"))
    author_id = mapped_column(sa.ForeignKey("author.id"))
    author: Mapped[Author] = relationship(back_populates="books")


class Team(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(None, primary_key=True)
    heroes: list["Hero"] = sqlmodel.Relationship(back_populates="team")


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(None, primary_key=True)
    name: str
    password: str | None = sqlmodel.Field(None, exclude=True)
    team_id: int | None = sqlmodel.Field(None, foreign_key="team.id")
    team: Team | None = sqlmodel.Relationship(back_populates="heroes")


@pytest.fixture
def session():
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    sqlmodel.SQLModel.metadata.create_all(engine)
    with orm.Session(engine) as session:
        books = [Book(title=title, size=Size(1, 2)) for title in "ab"]
        session.add(Author(name="Ann", notes={"seen": [1]}, books=books))
        session.add(Team(heroes=[Hero(name="Hal")]))
        session.commit()
        session.expunge_all()
        yield session
    engine.dispose()


def whole_author(session):
    books = orm.selectinload(Author.books).joinedload(Book.author)
    author = session.get(Author, 1, options=[books, orm.selectinload(Author.by_title)])
    assert author.titles == ["a", "b"]
    return author


@pytest.mark.parametrize("hint", [None, Author | None])
def test_copies_are_detached_clean_and_each_callers_own(session, hint):
    author = whole_author(session)
    assert type(coder_for(hint).pack(author)[2]) is Converted
    for back in copies(author, hint):
        state = sa.inspect(back)
        assert (state.detached, state.modified, state.key) == (True, False, sa.inspect(author).key)
        assert (back.name, back.notes, back.titles) == ("Ann", {"seen": [1]}, ["a", "b"])
        assert back.by_title["b"] is back.books[1]
        assert (back.books[0].author, back.books[0].size) == (back, Size(1, 2))
        back.notes["seen"].clear()
        back.books.pop().title = back.name = "changed"
    assert not session.dirty


@pytest.mark.parametrize("attach", ["add", "merge"])
def test_a_copy_can_join_a_session_and_be_edited(session, attach):
    *_, back, _ = copies(whole_author(session))
    session.close()
    back = session.merge(back, load=False) if attach == "merge" else session.add(back) or back
    assert not session.dirty
    back.notes["new"] = 1
    back.books.append(Book(title="c", size=Size(3, 4)))
    session.commit()
    assert (back.notes["new"], back.titles) == (1, ["a", "b", "c"])


def test_what_was_not_loaded_raises_until_the_copy_joins_a_session(session):
    back, *_ = copies(session.get(Author, 1, options=[orm.load_only(Author.id)]))
    session.close()
    for name in "name", "books":
        with pytest.raises(orm.exc.DetachedInstanceError):
            getattr(back, name)
    session.add(back)
    assert (back.name, len(back.books)) == ("Ann", 2)


def pickled_copy(instance):
    instance.route = Route([1])
    coder = coder_for(secrets=(b"secret",))
    payload, _, thaw, _ = coder.pack(instance)
    assert type(thaw) is Converted
    return coder.unpack(payload)[0]


@pytest.mark.parametrize("copy_of", [lambda author: next(copies(author)), pickled_copy])
def test_a_dynamic_relationship_raises_until_the_copy_joins_a_session(session, copy_of):
    author = whole_author(session)
    back = copy_of(author)
    for read in list, lambda shelf: shelf.count(), lambda shelf: shelf[0]:
        with pytest.raises(orm.exc.DetachedInstanceError, match=r"Author\.shelf"):
            read(back.shelf)
    assert author.shelf.count() == len(back.books) == 2
    session.close()
    assert session.merge(back, load=False).shelf.count() == 2


def test_an_instance_that_was_never_saved_can_be(session):
    back, *_ = copies(Author(name="Bo", books=[Book(title="z", size=Size(1, 1))]))
    assert sa.inspect(back).transient
    session.add(back)
    session.commit()
    assert back.titles == ["z"]
    assert list(copies([DataRow(1)], list[DataRow])) == [[DataRow(1)]] * 6


def test_changed_and_expired_instances_are_refused(session):
    author = session.get(Author, 1)
    author.name = "Bo"
    with pytest.raises(EncodeError, match=r"value<Author> has changes"):
        coder_for().pack(author)
    with pytest.raises(EncodeError, match="has changes"):
        pickled_copy(author)
    session.commit()
    with pytest.raises(EncodeError, match="expire_on_commit=False"):
        coder_for().pack(author)


def test_sqlmodel(session):
    team = session.get(Team, 1, options=[orm.selectinload(Team.heroes)])
    (hero,) = team.heroes
    for back in copies(team, Team):
        assert back.heroes == [hero]
        assert back.heroes[0].model_dump() == {"id": 1, "name": "Hal", "team_id": 1}
        back.heroes[0].name = "changed"
    for back in copies(Hero(name="Ida"), Hero):
        assert back.model_dump(exclude_unset=True) == {"name": "Ida"}
    with pytest.raises(EncodeError, match="exclude=True"):
        coder_for(Hero).pack(Hero(name="Ida", password="hunter2"))


def test_rows(session):
    query = sa.select(Author.id, Author.notes, sa.func.count().label("n")).group_by(Author.id)
    rows = session.execute(query).all()
    for back in copies(rows, list[sa.Row]):
        assert (back, type(back[0]), back[0]._asdict()) == (rows, sa.Row, rows[0]._asdict())
        back[0].notes.clear()
    mappings = session.execute(query).mappings().all()
    for back in copies(mappings):
        assert (back, type(back[0]), back[0]["n"]) == (mappings, sa.RowMapping, 1)
    for back in copies(session.execute(sa.select(Book, Author).join(Author)).all()):
        assert (back[1].Book.title, back[1].Author) == ("b", back[0].Author)


def test_relations_and_column_names_are_plain(session):
    row = session.execute(sa.select(Book.__table__)).first()
    for back in copies([whole_author(session).books, row._asdict()]):
        assert (type(back[0]), back[0][1].title, back[1]) == (list, "b", row._asdict())
        assert set(map(type, back[1])) == {str}


@pytest.mark.parametrize("codec", [None, SignedPickle("secret")])
def test_a_model_that_gains_a_column_is_a_miss(monkeypatch, codec):
    def release(**columns):
        columns |= {"id": mapped_column(sa.Integer, primary_key=True), "__module__": __name__}
        model = type("Shelf", (orm.declarative_base(),), {"__tablename__": "shelf", **columns})
        monkeypatch.setitem(globals(), "Shelf", model)
        return model

    payload = coder_for(None, codec).pack(release()(id=1))[0]
    release()
    assert coder_for(None, codec).unpack(payload)[0].id == 1
    release(width=mapped_column(sa.Integer))
    with pytest.raises(Unreadable, match="other fields"):
        coder_for(None, codec).unpack(payload)


@pytest.mark.parametrize("copy", [True, False])
def test_size_is_near_the_memory_really_held(session, copy):
    coder, author = coder_for(copy=copy), whole_author(session)
    coder.pack(author)
    payload, _, _, size = coder.pack(author)
    gc.collect()  # It empties the free lists, whose objects would go uncounted.
    tracemalloc.start()
    try:
        kept = [coder.unpack(payload)[1] for _ in range(200)]
        gc.collect()
        assert size == pytest.approx(tracemalloc.get_traced_memory()[0] / len(kept), rel=0.25)
    finally:
        tracemalloc.stop()
