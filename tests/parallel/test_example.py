from tests.distributed.test_training import EXAMPLE, example_losses


def test_one_long_packed_sequence_trains():
    first, *_, last = example_losses(2, EXAMPLE.with_name("train_long_context.py"), steps=5)
    assert last < first - 0.5
