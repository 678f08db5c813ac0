"""A shop for many tenants. Run as many instances as you like: `uvicorn shop:app`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from sqlalchemy import String, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tiered import Bloom, Cache
from tiered.contrib.sqlalchemy import Invalidator

engine = create_engine(os.environ.get("SHOP_DATABASE", "sqlite:///shop.db"))


class Base(DeclarativeBase):
    pass


class ProductRow(Base):
    __tablename__ = "products"

    tenant: Mapped[str] = mapped_column(String(50), primary_key=True)
    sku: Mapped[str] = mapped_column(String(50), primary_key=True)
    category: Mapped[str] = mapped_column(String(50), index=True)
    cents: Mapped[int]


@dataclass(frozen=True)
class Product:
    """What is cached: plain data, tied to no session."""

    sku: str
    category: str
    cents: int


@dataclass(frozen=True)
class Offer:
    category: str
    cents: int


def every_product() -> Iterator[tuple[str, str]]:
    query = select(ProductRow.tenant, ProductRow.sku).execution_options(yield_per=10_000)
    with Session(engine) as session:
        yield from ((tenant, sku) for tenant, sku in session.execute(query))


def category_tag(tenant: str, category: str) -> list[tuple[str, ...]]:
    return [("category", tenant, category)]


cache = Cache(os.environ.get("SHOP_REDIS", "redis://localhost:6379/0"), prefix="shop")
products = cache.namespace("products", ttl="30m", bloom=Bloom(every_product, capacity=1_000_000))
listings = cache.namespace("listings", ttl="10m")

# The only place that knows what a write makes stale.
invalidator = Invalidator(cache, engine, outbox=Base.metadata)
invalidator.track(ProductRow, products, key=("tenant", "sku"), tags=category_tag)


@products.cached(ignore=["session"])
def find_product(session: Session, tenant: str, sku: str) -> Product | None:
    row = session.get(ProductRow, (tenant, sku))
    return Product(row.sku, row.category, row.cents) if row else None


@listings.cached(
    ignore=["session"], tags=lambda session, tenant, category, page: category_tag(tenant, category)
)
def cheapest(session: Session, tenant: str, category: str, page: int) -> list[Product]:
    query = select(ProductRow).filter_by(tenant=tenant, category=category)
    rows = session.scalars(query.order_by("cents", "sku").offset(20 * page).limit(20))
    return [Product(row.sku, row.category, row.cents) for row in rows]


def open_session() -> Iterator[Session]:
    with Session(engine) as session:
        yield session


Database = Annotated[Session, Depends(open_session)]
app = FastAPI()


@app.get("/{tenant}/products/{sku}")
def get_product(session: Database, tenant: str, sku: str) -> Product:
    if product := find_product(session, tenant, sku):
        return product
    raise HTTPException(404, "no such product")


@app.get("/{tenant}/categories/{category}")
def list_products(session: Database, tenant: str, category: str, page: int = 0) -> list[Product]:
    return cheapest(session, tenant, category, max(page, 0))


@app.put("/{tenant}/products/{sku}", status_code=204)
def put_product(session: Database, tenant: str, sku: str, offer: Offer) -> None:
    session.merge(ProductRow(tenant=tenant, sku=sku, category=offer.category, cents=offer.cents))
    session.commit()  # Here, not in the dependency, whose end may come after the response.


@app.delete("/{tenant}/products/{sku}", status_code=204)
def delete_product(session: Database, tenant: str, sku: str) -> None:
    if row := session.get(ProductRow, (tenant, sku)):
        session.delete(row)
        session.commit()


@app.get("/cache")
def cache_state() -> dict[str, object]:
    stats = cache.stats()
    return {
        "state": cache.health().state,
        "bloom_ready": products.bloom.info().ready,
        "loads": stats.loads,
        "bloom_rejections": stats.bloom_rejections,
        "stale_served": stats.stale_served,
    }


if __name__ == "__main__":
    Base.metadata.create_all(engine)
