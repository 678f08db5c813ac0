"""A site with an outbox. The evaluator gives it `url` and `database`."""

from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tiered import Cache
from tiered.contrib.sqlalchemy import Invalidator


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "product"
    id: Mapped[int] = mapped_column(primary_key=True)


class Note(Base):
    __tablename__ = "note"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


engine = create_engine(f"sqlite:///{globals()['database']}")
cache = Cache(globals()["url"], redis_timeout=10)
invalidator = Invalidator(cache, engine, outbox=Base.metadata, relay_every="20ms")
invalidator.track(Product, cache.namespace("items"), key="id", tags=lambda id: [("page", id)])
invalidator.track(Product, cache.namespace("lists"))
Base.metadata.create_all(engine)


def insert(id):
    with Session(engine) as session, session.begin():
        session.add(Product(id=id))


@cache.namespace("notes").cached
def note(id: int) -> str | None:
    with Session(engine) as session:
        return getattr(session.get(Note, id), "text", None)


@cache.namespace("texts").cached
def texts() -> list[str]:
    with Session(engine) as session:
        return [each.text for each in session.scalars(select(Note).order_by(Note.id))]


def write_note(id, text):
    with Session(engine) as session, session.begin():
        session.merge(Note(id=id, text=text))


def close():
    invalidator.close()
    cache.close()
    engine.dispose()
