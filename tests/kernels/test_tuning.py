"""The choice among a kernel's schedules, on a stand-in for a GPU where a trial takes as long as it says."""

import pytest
import torch

from jagfuse.kernels import tuning

CPU = torch.device("cpu")
EVEN, SKEWED = [2, 4, 5], [90, 80, 6]


@pytest.fixture(autouse=True)
def stopwatch(monkeypatch, tmp_path):
    monkeypatch.setenv("JAGFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "can_time", lambda device: True)
    monkeypatch.setattr(tuning, "milliseconds", lambda device, run: run())
    tuning.Tuner("kernel", 3).flag(CPU).zero_()


def choice(times, elements=tuning.TUNED_ELEMENTS, tuner=None, trials=None):
    """Makes one call, whose kernel meets a long row if `times` is `SKEWED`."""
    tuner = tuner or tuning.Tuner("kernel", 3)

    def launch():
        tuner.flag(CPU).add_(times is SKEWED)

    def trial(way):
        launch()
        (trials if trials is not None else []).append(way)
        return times[way]

    way = tuner.choose(CPU, 1000, elements, trial)
    launch()
    return way


def test_the_fastest_schedule_is_remembered_for_its_size(tmp_path):
    assert choice([5, 4, 2]) == 2
    assert choice([]) == 2
    assert choice([5, 1, 2], 100 * tuning.TUNED_ELEMENTS) == 1
    for path in tmp_path.rglob("*.choice"):
        path.write_text("7")
    assert choice([5, 4.9, 6]) == 0


def test_small_inputs_are_not_timed():
    assert choice([], 1000) == 0


def test_a_few_long_rows_are_timed_though_they_are_small_in_all():
    assert tuning.Tuner("kernel", 3).choose(CPU, 2, 2 * tuning.LONG_ROW_ELEMENTS, [5, 4, 2].__getitem__) == 2


def test_the_choice_follows_the_skew_of_the_traffic():
    tuner, trials = tuning.Tuner("kernel", 3), []
    assert [choice(times, tuner=tuner) for times in (EVEN, EVEN, SKEWED, SKEWED, SKEWED)] == [0, 0, 0, 2, 2]
    later = [choice(EVEN, tuner=tuner, trials=trials) for _ in range(tuning.SKEWED_CALLS + 2)]
    assert (later[0], later[-1], trials) == (2, 0, [])


def test_a_skewed_first_batch_does_not_decide_for_even_ones():
    tuner = tuning.Tuner("kernel", 3)
    assert choice(SKEWED, tuner=tuner) == 2
    assert [choice(EVEN, tuner=tuner) for _ in range(tuning.SKEWED_CALLS + 2)][-1] == 0


def test_rare_long_rows_do_not_cost_a_wait_in_every_call():
    tuner, trials = tuning.Tuner("kernel", 3), []
    for call in range(2000):
        choice(SKEWED if call % 20 == 19 else EVEN, tuner=tuner, trials=trials)
    assert len(trials) < 30
