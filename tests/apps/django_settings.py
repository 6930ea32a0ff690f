import os

SECRET_KEY = "for tests"
INSTALLED_APPS = ["django_rq"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["TEST_POSTGRES_PORT"],
        "USER": "postgres",
        "NAME": "postgres",
        "CONN_MAX_AGE": None,
    }
}
RQ_QUEUES = {"default": {"URL": os.environ["TEST_REDIS_URL"]}}
