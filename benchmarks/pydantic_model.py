"""Apart, so that only the section that needs pydantic imports it, and pickle can find it."""

from pydantic import BaseModel


class ProductModel(BaseModel):
    id: int
    name: str
    price: float
    stock: int
    active: bool
    category: str
