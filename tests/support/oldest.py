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
    "processors need transformers 5.27": (
        *("media/test_batches.py", "/test_preparing_media.py", "/test_combined_jobs.py::test_trainer"),
        *("same_batches[pictures]", "same_batches[picture_chats]"),
    ),
    "the audio extra needs transformers 5.27": ("test_the_audio_extra",),
    "s3fs 2024.6 has no conditional write": ("it_publishes_replaces_no_other[other]", "test_nor_does_a_copy"),
    "transformers 4 keeps a step of SmolLM2's that the C tokenizer does not take": (
        *("loaded_tokenizers[HuggingFaceTB", "test_odd_text_gives_the_reference_ids[HuggingFaceTB"),
        "SmolLM2-135M-Instruct-True-word cache",
    ),
    "torch 2.6 reads the page as Python": ("[tuning-samples.md]",),
    "needs a peer that is not installed": ("pretrain_jax.py", "/test_types.py"),
    "transformers 4.53 packs no GPT-2 and no encoder": (
        *("segments_alone[gpt2-eager-best_fit", "segments_alone[gpt2-sdpa-best_fit"),
        *("segments_alone[gpt2-eager-concat", "segments_alone[gpt2-sdpa-concat"),
        *("changes_nothing[gpt2-best_fit", "changes_nothing[gpt2-concat", "over_targets[gpt2-best_fit"),
        *("test_a_packed_encoder", "test_check_packing_sees_an_encoder", "test_packed_spans_give_t5"),
        *("keeps_the_borders_from_flash_attention", "test_segments_in_multiples_keep", "[tasks.md]"),
        *("samples_run[README.md]", "request_alone[GPT2LMHeadModel-True]", "test_two_ranks_get_the_gradients"),
        "test_a_trained_tagger_predicts_on_packed",
    ),
    "transformers 4's encoders refuse the keys of with_ids": (
        *("change_a_classifiers_loss", "has_no_score_to_learn", "that_of_its_pairs_alone"),
    ),
    "transformers 4's GPT-2 class has its own encoding methods, and is not remembered": (
        *("/test_remembered_tokenizers.py", "known_tokenizer_import_nothing_heavy"),
    ),
    "the test itself uses a newer interface": (
        *("test_fused_experts", "test_objects_do_not_gain_other_rows_keys", "test_the_hub_is_asked_three_times"),
        *("test_jax_on_two_processes", "test_the_example_trains[packed-1]", "test_the_example_trains_and_its_first"),
        *("OSError-no/such/folder", "test_tags_are_numbered_by_the_whole_input"),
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
    lacks_pil_classes = isinstance(error, AttributeError) and str(error).endswith("ImageProcessorPil")
    if lacks_a_peer or lacks_pil_classes or (isinstance(error, MissingExtraError) and "5.27" in str(error)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, str(error))
    return report
