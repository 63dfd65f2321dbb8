import gc

import pytest

from torch_kband.garbage import collection_paused


def test_a_pause_leaves_the_collector_as_it_was_even_after_an_error():
    with pytest.raises(KeyError), collection_paused():
        with collection_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
