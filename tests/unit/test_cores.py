"""The small deciding objects, on a simulated clock."""

from pystorm.engine.credits import FIRST_WINDOW, Receiver, Sender
from pystorm.engine.frames import Cause, Kind, Report
from pystorm.engine.ledger import Lateness, Ledger
from pystorm.engine.retries import History
from pystorm.engine.roots import INDEX_BITS
from pystorm.engine.window import Window
from pystorm_supervisor.slots import Job, Kill, Slots, Start, Stop


def ledger_with(*batches):
    ledger = Ledger(timeout_secs=10)
    for batch in batches:
        ledger.open(batch, range(3), None, now=0, patience=10)
        ledger.apply(Report(0, {batch: 0b1}), now=-100)
    return ledger


def acked(outcome):
    return [row for _, rows in outcome.acked for row in rows]


def test_a_root_is_acked_when_both_its_batch_and_its_own_entry_are_zero():
    ledger, root = ledger_with(1), 1 << INDEX_BITS | 1

    assert acked(ledger.apply(Report(0, {1: 0b1}, holds={root: 7}), 0)) == [0, 2]
    # The holder lets go, but has sent a child on, whose report is still to come.
    assert acked(ledger.apply(Report(0, {1: 0b10}, holds={root: 7}), 0)) == []
    assert acked(ledger.apply(Report(0, {1: 0b10}), 0)) == [1]
    assert ledger.pending == 0


def test_a_childs_report_may_overtake_its_parents():
    ledger = ledger_with(1)

    assert acked(ledger.apply(Report(0, {1: 0b10}), 0)) == []
    assert acked(ledger.apply(Report(0, {1: 0b11}), 0)) == [0, 1, 2]


def test_s6_a_held_root_is_overdue_only_after_the_timeout():
    ledger = ledger_with(1)
    ledger.apply(Report(0, {1: 0b1}, holds={1 << INDEX_BITS | 1: 7}), 0)

    assert list(ledger.overdue(9)) == []
    assert [(rows, why) for _, rows, why in ledger.overdue(10)] == [([1], Lateness.IGNORED)]


def test_a_batch_behind_a_moving_queue_is_not_to_blame():
    ledger = ledger_with(1, 2)
    ledger.apply(Report(0, {1: 0b1}), 9)

    assert [why for _, _, why in ledger.overdue(10)] == [Lateness.QUEUED]
    assert [why for _, _, why in ledger.overdue(15)] == [Lateness.STUCK]


def test_the_window_grows_only_when_full_and_quick_and_halves_once_when_slow():
    window = Window(8, timeout_secs=30)
    window.acked(8, sent_at=0, now=1)
    assert window.size == 8

    window.filled(2)
    window.acked(8, sent_at=2, now=3)
    assert window.size == 16

    window.acked(1, sent_at=4, now=14)
    window.acked(1, sent_at=5, now=15)
    assert window.size == 8


def test_backoff_doubles_up_to_a_cap_and_only_blame_spends_attempts():
    history, delays = History(), []
    for _ in range(6):
        history = history.after(Cause("bolt", "down", attempts=None))
        delays.append(history.delay(1))

    assert delays == [1, 2, 4, 8, 10, 10]
    blamed = Cause("bolt", "bad", attempts=2)
    assert history.after(blamed).after(blamed) is None


def test_credit_is_per_channel_and_any_of_it_sends_one_frame():
    busy, other = Sender(1, 9, 0, False), Sender(2, 9, 0, False)
    for sender in (busy, busy, other):
        sender.push(Kind.DATA, 100 * FIRST_WINDOW)
    busy.push(Kind.END)

    (first,) = busy.release()
    assert len(list(other.release())) == 1
    assert list(busy.release()) == [], "END must not overtake data"

    receiver = Receiver(9, channels=2)
    receiver.consumed(first, secs=0.001)
    busy.grant(*receiver.take_credits())
    assert [frame.kind for frame in busy.release()] == [Kind.DATA, Kind.END]


def test_credit_covers_about_a_tenth_of_a_second_of_work():
    sender, receiver = Sender(1, 2, 0, False), Receiver(2, channels=1)
    for _ in range(200):
        sender.push(Kind.DATA, 744)
        for frame in sender.release():
            receiver.consumed(frame, secs=0.01)
        for credit in receiver.take_credits():
            sender.grant(credit)

    assert sender.limit - sender.consumed in range(9900, 10_100)


def test_a_slot_restarts_at_once_and_then_backs_off():
    slots, job, now, waits = Slots(), Job("t", 1), 0.0, []
    assert list(slots.steps({1: job}, {}, now)) == [Start(1, job, again=False)]
    for _ in range(4):
        died_at = now
        assert not slots.exited(1, now)
        while not list(slots.steps({1: job}, {}, now)):
            now += 0.01
        waits.append(round(now - died_at, 1))

    assert waits == [0, 0.1, 0.2, 0.4]
    assert (slots.quick_deaths("t", now), slots.quick_deaths("t", now + 11)) == (4, 0)


def test_a_reassigned_slot_is_stopped_then_killed_before_its_successor_starts():
    slots, old, new = Slots(), Job("t", 1), Job("t", 2)
    list(slots.steps({1: old}, {}, 0))

    steps = [list(slots.steps({1: new}, {1: 3}, now)) for now in (1, 3.9, 4)]

    assert steps == [[Stop(1)], [], [Kill(1)]]
    assert slots.exited(1, 5)
    assert list(slots.steps({1: new}, {}, 5)) == [Start(1, new, again=False)]


def test_a_batch_behind_a_moving_one_is_queued_whatever_was_reported_last():
    ledger = ledger_with(1, 2, 3)
    ledger.apply(Report(0, {1: 0}), now=9)
    ledger.apply(Report(0, {3: 0}), now=9.5)

    assert [lateness for _, _, lateness in ledger.overdue(10)] == [Lateness.QUEUED] * 3
    assert [lateness for _, _, lateness in ledger.overdue(20)] == [Lateness.STUCK] * 3
