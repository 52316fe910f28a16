import numpy as np
import pytest

from jostle.engine.core.array_store import ArrayStore


@pytest.mark.parametrize("has_folder", [False, True])
def test_inputs_stay_as_they_were_put_while_the_buffer_is_reused(has_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("jostle.engine.core.array_store.CHUNK_BYTES", 5 * 12)
    monkeypatch.setattr("jostle.engine.core.data._CACHED_VALUES", 2 * 3)
    store, x, taken = ArrayStore(tmp_path if has_folder else None), np.zeros(3, np.float32), []
    for number, example in enumerate([0, 0, *range(13), 4]):
        x[:] = number
        store.put((example, 0), x)
        taken += store.take([(example, 0)])
    assert [each[0] for each in taken] == list(range(16))
    assert [each[0] for each in store.take(list(store))] == [2, 3, 4, 5, 15, *range(7, 15)]
