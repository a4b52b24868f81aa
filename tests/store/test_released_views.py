import json

import pytest
from store import released_views
from store.released_views import loader_of, rows_of

import batchwright as bw

SAVED = json.loads(released_views.FILE.read_text())


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    return [released_views.views(folder, as_released) for as_released in (False, True)]


@pytest.mark.parametrize("name", SAVED)
def test_a_run_on_a_view_of_release_0_2_resumes_with_the_step_that_the_error_names(name, views):
    by_default, as_released = views
    with pytest.raises(bw.ArgumentError, match=r"by='document'.*by=\(field, 'document'\).*by='ids'"):
        loader_of(by_default[name]).load_state_dict(SAVED[name]["state"])
    loader = loader_of(as_released[name])
    loader.load_state_dict(SAVED[name]["state"])
    assert rows_of(loader) == SAVED[name]["rows"]
