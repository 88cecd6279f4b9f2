from tests.batch.commands import scratch  # noqa: F401
