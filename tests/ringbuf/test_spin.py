from ringbuf.spin import WINDOW_SECONDS, Spinner


def spins_begun(gap, requests=1000):
    """How often it starts to spin, if work comes every `gap` seconds."""
    now = 1.0
    spinner, begun = Spinner(lambda: now), 0
    for _ in range(requests):
        spinner.found_work()
        begun += spinner.spin()
        now += gap
    return begun


def test_it_spins_while_work_comes_within_the_window():
    assert spins_begun(WINDOW_SECONDS / 2) == 1000


def test_it_all_but_stops_spinning_when_that_does_not_pay():
    assert 1 < spins_begun(WINDOW_SECONDS * 2) < 10


def test_a_spin_ends_with_its_window_and_does_not_resume_without_work():
    now = 1.0
    spinner = Spinner(lambda: now)
    spinner.found_work()
    assert spinner.spin()
    now += WINDOW_SECONDS * 1.01
    assert [spinner.spin() for _ in range(20)] == [False] * 20
