"""A Django project for the tests: one app, on SQLite, PostgreSQL and MySQL."""

import django
import pymysql
from django.conf import settings


class Router:
    """Sends every query to the database under test."""

    alias = "default"

    def db_for_read(self, model, **hints):
        return Router.alias

    db_for_write = db_for_read


def configure(databases):
    pymysql.install_as_MySQLdb()
    settings.configure(
        DATABASES=databases,
        SECRET_KEY="for the tests",
        DATABASE_ROUTERS=[Router()],
        INSTALLED_APPS=["tiered.contrib.django", "django_shop"],
        DEFAULT_AUTO_FIELD="django.db.models.AutoField",
        ROOT_URLCONF="django_shop.views",
        ALLOWED_HOSTS=["testserver"],
    )
    django.setup()
