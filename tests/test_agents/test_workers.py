"""A user's function gives on an episode's thread what it gives on the main one."""

import asyncio
import decimal
import signal
import threading
import time
from functools import partial

import pytest

from infra.agents.seats import Kind, Seat
from infra.agents.workers import Job, Lane, Workers
from infra.scoring.guard import TimeLimit


def called(tool, workers=None):
    job = Seat(Kind(), {"f": tool}).call({"function": {"name": "f", "arguments": {}}})
    return (workers or Workers(20, True)).all([job])[0]


def alarm():
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return "True"


def caught():
    try:
        return alarm()
    except Exception as error:
        return f"Error: {error}"


def verified():
    from math_verify import parse, verify

    return verify(parse("$1/2$"), parse("$0.5$"))


def own_loop():
    return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, True))


@pytest.mark.parametrize("tool", [caught, verified, own_loop])
def test_the_need_for_the_main_thread_is_seen_however_it_is_told(tool):
    asyncio.set_event_loop(loop := asyncio.new_event_loop())  # as in a new process
    try:
        assert called(tool)[:2] == ("True", None)
    finally:
        asyncio.set_event_loop(None)
        loop.close()


def test_a_result_that_quotes_another_programs_error_is_not_asked_for_again():
    texts = ["RuntimeError: There is no current event loop in thread 'MainThread'."]
    assert called(texts.pop).error is None


def test_settings_made_at_import_hold_in_a_tool():
    with decimal.localcontext(prec=40):
        assert called(lambda: decimal.Decimal(1) / 3).value == "0." + "3" * 40


def test_a_loop_that_has_timed_out_is_stopped_and_cannot_hold_up_the_exit(monkeypatch):
    monkeypatch.setattr(TimeLimit, "has_struck", False)
    ended, over = threading.Event(), []

    def spin():
        try:
            while not over:
                pass
        finally:
            ended.set()

    assert called(spin, Workers(0.05, True)).timed_out
    stopped = ended.wait(2)
    over.append(True)
    assert stopped and TimeLimit.has_struck


def test_an_async_tool_that_has_timed_out_is_cancelled():
    cancelled = threading.Event()

    async def wait():
        try:
            await asyncio.sleep(30)
        finally:
            cancelled.set()

    assert called(wait, Workers(0.2, True)).timed_out and cancelled.wait(5)


def test_a_quick_tool_is_waited_for_although_environments_were_slow_to_make():
    """A resumed run makes them anew, and must still decode the same rows together."""
    workers = Workers(20, True)
    workers.begin_rollout()
    workers.all([Job("make", Lane(), partial(time.sleep, 0.3))])
    workers.start(0, Job("quick", Lane(), partial(time.sleep, 0.002)))
    assert workers.results(wait=False)


def test_the_generator_is_idle_while_a_tool_has_the_main_thread():
    workers = Workers(20, False)
    called(partial(time.sleep, 0.05), workers)
    assert workers.idle_seconds >= 0.05


@pytest.mark.parametrize("kind", ["text", "image", ["a", "b"]])
def test_records_that_have_a_type_are_not_taken_for_content_parts(kind):
    found = [{"type": kind, "file": "a"}]
    assert called(lambda: found)[:2] == (str(found), None)


def test_content_parts_are_joined_or_refused():
    assert called(lambda: [{"type": "text", "text": x} for x in "ab"]).value == "ab"
    assert "an image" in called(lambda: [{"type": "image", "image": object()}]).error
