from hypothesis import given
from hypothesis import strategies as st

from harness.data import order


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9))
def test_the_ranks_shares_make_up_the_batch(size, ranks, most):
    shares = [order.shares(slice(7, 7 + size), rank, ranks, most) for rank in range(ranks)]
    counted = [(span, weight) for share in shares for span, weight in share if weight]
    assert len({len(share) for share in shares}) == 1
    assert [index for span, _ in counted for index in range(span.start, span.stop)] == list(range(7, 7 + size))
    assert all(weight == (span.stop - span.start) / size and span.stop - span.start <= most for span, weight in counted)


@given(st.integers(9, 40), st.integers(1, 9), st.booleans(), st.integers(0, 8))
def test_the_position_of_a_step_is_where_walking_the_batches_leads(count, size, drop_last, offset):
    batching, origin = order.Batching(count, size, drop_last), order.Position(100, 2, offset)
    walked = [(epoch, span.start) for epoch in (2, 3, 4) for span in batching.spans(offset * (epoch == 2))]
    derived = [batching.position(100 + done, origin) for done in range(len(walked))]
    assert [(one.epoch, one.offset) for one in derived] == walked
    assert batching.steps_by(5, origin) == 100 + len(walked)
