from django.db import models


class Category(models.Model):
    pass


class Label(models.Model):
    pass


class Product(models.Model):
    slug = models.CharField(max_length=40, db_default="unnamed")
    price = models.IntegerField(default=10)
    category = models.ForeignKey(Category, models.CASCADE, null=True)
    label = models.ForeignKey(Label, models.SET_NULL, null=True, related_name="+")
    labels = models.ManyToManyField(Label)


class Book(Product):
    isbn = models.CharField(max_length=20)


class Bargain(Product):
    class Meta:
        proxy = True


class Stock(models.Model):
    pk = models.CompositePrimaryKey("shop", "item")
    shop = models.CharField(max_length=20)
    item = models.IntegerField()
    count = models.IntegerField(default=0)
