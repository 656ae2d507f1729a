"""Prefill and decode lose each other, while the gateway still reaches both."""

from tests.support.split_stack import split_stack


def test_a_partition_ends_in_recovery_or_a_clear_error(tiny, tmp_path):
    with split_stack(tiny("llava"), tmp_path) as stack:
        stack.check_partitions(cause="the ticket's owner")
