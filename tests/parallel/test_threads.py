import threading
import time

import pytest

from dist_iova.parallel.threads import map_threaded


def test_results_keep_their_order_and_few_tasks_are_taken_ahead():
    taken = []

    def tasks():
        for number in range(40):
            taken.append(number)
            yield number

    def work(number):
        time.sleep(0.002 * (number % 3 == 0))
        return number

    for place, result in enumerate(map_threaded(work, tasks())):
        assert result == place
        assert len(taken) <= place + 5
    assert len(taken) == 40


def test_a_lone_task_runs_on_the_callers_thread():
    assert list(map_threaded(lambda _: threading.get_ident(), [0])) == [threading.get_ident()]


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_threaded(lambda number: 1 / number, [1, 0, 2]))
