import gc

import pytest

from batchwright._engine.core.jobs import collecting_rarely


def test_the_thresholds_come_back_after_an_error_and_after_jobs_that_overlap():
    usual, first, second = gc.get_threshold(), collecting_rarely(), collecting_rarely()
    with pytest.raises(ZeroDivisionError), collecting_rarely():
        _ = 1 / 0
    assert gc.get_threshold() == usual
    first.__enter__()
    second.__enter__()
    assert gc.get_threshold()[0] > usual[0]
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == usual
