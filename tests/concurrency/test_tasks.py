import asyncio

import pytest

from gridjobs.concurrency.tasks import each, forever


async def cancelled_elsewhere():
    shared = asyncio.get_running_loop().create_future()
    shared.cancel()
    await shared


@pytest.mark.parametrize(("count", "lost"), [(1, 0), (3, 0), (3, 2)])
async def test_an_item_that_is_cancelled_from_inside_is_an_error(count, lost):
    async def work(number):
        return await cancelled_elsewhere() if number == lost else number

    with pytest.raises(RuntimeError, match="was cancelled"):
        await each(work, range(count))


async def test_an_error_that_is_no_exception_is_passed_on_and_ends_the_queue():
    class TaskTimeout(BaseException):
        pass

    begun = []

    async def work(number):
        begun.append(number)
        raise TaskTimeout

    with pytest.raises(TaskTimeout):
        await each(work, range(5), limit=2)
    assert begun == [0]


@pytest.mark.parametrize("count", [1, 3])
async def test_the_callers_own_cancellation_stays_one(count):
    begun = asyncio.Event()

    async def work(_):
        begun.set()
        await forever()

    caller = asyncio.create_task(each(work, range(count)))
    await begun.wait()
    caller.cancel()
    await asyncio.wait([caller])
    assert caller.cancelled()
