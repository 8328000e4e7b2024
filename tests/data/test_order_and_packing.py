from hypothesis import given
from hypothesis import strategies as st

from data.order import Cursor, Order
from data.packing import Packer
from data.samples import RowSize

MAX_LENGTH = 20


def sizes_of(lengths):
    return [RowSize(row, (length,), 1, 0, length) for row, length in enumerate(lengths)]


@given(st.integers(1, 40), st.integers(1, 9), st.none() | st.integers(0, 2**32 - 1))
def test_each_epoch_holds_every_row_once_and_any_cursor_continues_it(rows, batch_size, seed):
    order = Order(rows, batch_size, epochs=2, shuffle_seed=seed)
    windows = list(order.windows(Cursor()))
    for epoch in (0, 1):
        steps = [window.rows for window in windows if window.epoch == epoch]
        assert sorted(row for step in steps for row in step) == list(range(rows))
        assert all(len(step) == batch_size for step in steps[:-1])
    for done, window in enumerate(windows, 1):
        assert list(order.windows(window.after)) == windows[done:]


def test_the_order_depends_on_the_seed_and_the_epoch():
    orders = [window.rows for seed in (0, 1, None) for window in Order(50, 50, 2, seed).windows(Cursor())]
    assert len({tuple(order) for order in orders[:5]}) == 5
    assert orders[4] == orders[5] == list(range(50))


@given(
    st.lists(st.integers(1, MAX_LENGTH), min_size=1, max_size=40),
    st.builds(Packer, st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.just(MAX_LENGTH), st.booleans()),
)
def test_dealing(lengths, packer):
    dealt = packer.deal(sizes_of(lengths))
    assert sorted(size.row for packs in dealt for pack in packs for size in pack) == list(range(len(lengths)))
    assert len(dealt) == packer.ranks
    for packs in dealt:
        assert len(packs) == len(dealt[0]) >= packer.least_count
        assert [] not in packs or all(len(pack) <= 1 for pack in packs), "a filler, though a pack could be split"
        for pack in packs:
            load = sum(size.tokens for size in pack) / MAX_LENGTH if packer.packing else len(pack)
            assert load <= packer.micro_batch_size
    if packer.packing:
        loads = [sum(size.tokens for pack in packs for size in pack) for packs in dealt]
        assert max(loads) - min(loads) <= max(lengths)


def test_rows_that_fit_together_are_packed_together():
    (packs,) = Packer(1, 1, 1, MAX_LENGTH, True).deal(sizes_of([15, 10, 5, 10]))
    assert [sum(size.tokens for size in pack) for pack in packs] == [20, 20]
