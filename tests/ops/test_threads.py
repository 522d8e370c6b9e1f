"""Work that is spread over the cores comes back in order, and leaves the process as it was."""

import pytest
from threadpoolctl import threadpool_info

from refimpl._numba.threads import on_all_cores, with_products


def test_nested_work_comes_back_in_order_and_blas_gets_its_threads_back():
    before = threadpool_info()
    table = with_products(lambda i: with_products(lambda j: 3 * i + j, range(3)), range(4))
    assert table == [[3 * i + j for j in range(3)] for i in range(4)]
    assert threadpool_info() == before


@pytest.mark.parametrize("failing", [0, 1, 19])
def test_an_error_on_any_thread_reaches_the_caller(failing):
    with pytest.raises(ZeroDivisionError):
        on_all_cores(lambda i: 1 / (i - failing), range(20))
