"""The cache, Prefect's own, and right-sizing, on a Slurm that enforces memory."""

from tests.prefect.helpers import OnSlurm, side_by_side
from tests.support.slurm import memory_lab, using


@side_by_side(idle=True)
def test_flows_rerun_only_what_they_must_and_a_task_settles_on_what_it_needs(site, here):
    with memory_lab() as lab, OnSlurm(lab) as there:
        given = {"url": there.url, "folder": str(there.folder), "little": using(100), "much": using(3000)}
        sweeps, (first, settled, hungry) = site.server.value_of(site.server.script("remembering.py:main", **given))
    everything = ["liver", "lung", "skin"]
    assert sweeps[:3] == [[None, everything], [[10, 8, 8], ["lung"]], [[15, 12, 12], everything]]
    assert sweeps[3:] == [[[20, 16, 16], everything], [[20, 16, 16], []], [[25, 20, 20], everything]]
    assert (first, settled[0] <= 512, hungry[0] <= 512, hungry[-1]) == ([4096], True, True, 4096)
