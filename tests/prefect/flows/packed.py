"""A map in packs, whose second try has other items in another order."""

import os
import time

from prefect import flow, runtime

from prefect_grid import grid_task


def work(item, folder):
    with open(f"{folder}/ran", "a") as file:
        print(item, file=file)
    while item == 3 and not os.path.exists(f"{folder}/gate"):
        time.sleep(0.1)
    return item * 2


@flow
def sweep(url, folder):
    items = [1, 2, 3, 4, 5] if runtime.flow_run.run_count == 1 else [9, 5, 3, 1]
    assert grid_task(on=url, pack=5)(work).map(items, folder).result() == [item * 2 for item in items]
