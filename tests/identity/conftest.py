import pytest

from tests.secure import Secure


@pytest.fixture(params=["credentials", "no credentials"])
def any_farm(request, cluster):
    """A chooser of each kind, with one real host, `a`."""
    if request.param == "credentials":
        cluster.secure = Secure(cluster)
    else:
        cluster.start_chooser()
    cluster.reporter = cluster.start_reporter("a", "reservable=1", fake=False)
    return cluster
