"""A pytest plugin for the oldest libraries: skip what needs a peer that is absent, or says that it needs more."""

import pytest

from batchwright import MissingExtraError

# They need newer libraries than our lower bounds.
PEERS = ("lightning", "matplotlib", "megatron", "mypy", "optax", "polars", "trl", "webdataset")


def reason_to_skip(error):
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and error.name in PEERS:
        return f"needs {error.name}"
    if isinstance(error, MissingExtraError) and "which transformers" in str(error):
        return "needs a newer transformers"
    return None


def skipped_if_too_old(report, call):
    if call.excinfo and (reason := reason_to_skip(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return skipped_if_too_old((yield), call)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return skipped_if_too_old(report, report.call)
