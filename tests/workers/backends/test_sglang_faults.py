"""SGLang's own hand-off between hosts that freeze, die and lose each other."""

import signal
import time

import pytest

from tests.support.namespaces.split_stack import split_stack
from tests.support.processes import signal_all, wait_until
from tests.workers.backends import sglang_on_cpu

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

SGLANG_GIVES_UP_SECONDS = 30


@pytest.fixture(scope="module")
def stack(tiny, tmp_path_factory):
    options = {"python": sglang_on_cpu.python(), **sglang_on_cpu.environment()}
    folder = tmp_path_factory.mktemp("split")
    with split_stack(tiny("qwen2_5_vl"), folder, *sglang_on_cpu.FLAGS, **options) as stack:
        yield stack


def signal_prefills(stack, number):
    for host in ("prefill-1", "prefill-2"):
        signal_all(stack.processes[host], number)


def strand_blocks(stack):
    """Decode tells a frozen prefill worker where to write. Returns an undisturbed answer."""
    [expected] = {stack.ask() for _ in range(2)}
    signal_prefills(stack, signal.SIGSTOP)
    assert stack.ask().startswith("UNAVAILABLE")
    assert stack.rows_in_use()
    return expected


def test_a_partition_ends_in_recovery_or_a_clear_error(stack):
    stack.check_partitions(cause="the rendezvous at")


def test_blocks_are_not_reused_while_a_frozen_prefill_could_still_write_to_them(stack):
    expected = strand_blocks(stack)
    time.sleep(SGLANG_GIVES_UP_SECONDS + 3)
    assert stack.rows_in_use()
    signal_prefills(stack, signal.SIGCONT)
    wait_until(lambda: all(each["healthy"] for each in stack.workers()) and not stack.rows_in_use())
    assert [stack.ask() for _ in range(2)] == [expected] * 2


def test_blocks_come_back_once_that_prefill_is_dead(stack):
    strand_blocks(stack)
    signal_prefills(stack, signal.SIGKILL)
    wait_until(lambda: not stack.rows_in_use(), seconds=20)
