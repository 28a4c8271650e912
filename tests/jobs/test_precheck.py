import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from schedload._jobs.batch.precheck import first_problem
from schedload._model.errors import NoMatchError
from tests.jobs.tasks import numbered

HOSTS = [{"cpus": 8, "mem": 500}, {"cpus": 2, "mem": 1000, "gpus": 1, "vcs": 2}]


def fits(request):
    amounts = {name: value for name, value in request.items() if isinstance(value, int)}
    amounts |= request.get("use", {})
    return request.get("app") != "banned" and any(
        all(host.get(name, 0) >= amount for name, amount in amounts.items()) for host in HOSTS
    )


def check(requests):
    """The index of the request that is reported, and the number of questions that took."""
    tasks = [numbered(number, one) for number, one in enumerate(requests)]
    asked = []

    def problem_of(task):
        asked.append(task)
        return None if fits(task.request) else NoMatchError("never")

    task, _ = first_problem(tasks, problem_of) or (None, None)
    return task and task.number, len(asked)


REQUEST = st.fixed_dictionaries(
    {},
    optional={
        "cpus": st.integers(1, 3),
        "mem": st.sampled_from([0, 100, 500, 1000]),
        "gpus": st.integers(0, 1),
        "use": st.sampled_from([{"vcs": 1}, {"vcs": 2}, {"vcs": 3}, {"sim": 1}]),
        "app": st.sampled_from(["a", "b", "banned"]),
    },
)


@given(st.lists(REQUEST.filter(fits)), st.lists(REQUEST))
def test_it_finds_the_line_that_asking_about_each_would(possible, others):
    requests = possible + others
    first = next((number for number, one in enumerate(requests) if not fits(one)), None)
    assert check(requests)[0] == first


@pytest.mark.parametrize(
    "order", [sorted, reversed, lambda sizes: random.Random(1).sample(sizes, 500)]
)
def test_five_hundred_sizes_take_few_questions(order):
    assert check([{"mem": size} for size in order(range(500))]) == (None, 1)
    mixed = [{"mem": size, "cpus": 8 if size <= 500 else 2} for size in order(range(0, 1000, 2))]
    assert check(mixed) == (None, 2)
    number, questions = check([{"mem": size} for size in order(range(700, 1200))])
    assert number is not None and questions <= 10
