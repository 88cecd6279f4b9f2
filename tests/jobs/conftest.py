from tests.jobs.commands import scratch  # noqa: F401
