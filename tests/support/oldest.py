"""A pytest plugin for `make test-oldest`. It skips what needs more than our lower bounds, and says why."""

import pytest

from batchwright import MissingExtraError

# These need newer libraries themselves, and are not installed.
PEERS = ("lightning", "matplotlib", "megatron", "optax", "polars", "trl", "webdataset")
# Each reason, with parts of the ids of the tests that it holds for.
SKIPPED = {
    "batchwright.trainer needs transformers 5.27": (
        *("/test_trainer.py", "/test_trainer_tasks.py", "/test_trainer_runs.py"),
        *("/test_task_examples.py", "/test_distributed.py"),
    ),
    "needs a peer that is not installed": ("pretrain_jax.py", "/test_types.py"),
    "transformers 4.53 packs no GPT-2 and no encoder": (
        *("segments_alone[gpt2-eager-best_fit", "segments_alone[gpt2-sdpa-best_fit"),
        *("segments_alone[gpt2-eager-concat", "segments_alone[gpt2-sdpa-concat"),
        *("changes_nothing[gpt2-best_fit", "changes_nothing[gpt2-concat", "over_targets[gpt2-best_fit"),
        *("test_a_packed_encoder", "test_check_packing_sees_an_encoder", "test_packed_spans_give_t5"),
        *("keeps_the_borders_from_flash_attention", "test_segments_in_multiples_keep", "[tasks.md]"),
    ),
    "transformers 4's encoders refuse the keys of with_ids": (
        *("change_a_classifiers_loss", "has_no_score_to_learn", "that_of_its_pairs_alone"),
    ),
    "transformers 4's GPT-2 class has its own encoding methods, and is not remembered": (
        *("/test_remembered_tokenizers.py", "known_tokenizer_import_nothing_heavy"),
    ),
    "the test itself uses a newer interface": (
        *("test_fused_experts", "test_objects_do_not_gain_other_rows_keys", "test_the_hub_is_asked_three_times"),
        *("test_jax_on_two_processes", "test_the_example_trains[packed-2]", "test_the_example_trains_and_its_first"),
        "OSError-no/such/folder",
    ),
}


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, parts in SKIPPED.items():
            if any(part in f"/{item.nodeid}" for part in parts):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return _skipped_if_too_old((yield), call)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _skipped_if_too_old(report, report.call)


def _skipped_if_too_old(report, call):
    error = call.excinfo and call.excinfo.value
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    lacks_a_peer = isinstance(error, ModuleNotFoundError) and error.name in PEERS
    if lacks_a_peer or (isinstance(error, MissingExtraError) and "batchwright.trainer needs Trainer" in str(error)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, str(error))
    return report
