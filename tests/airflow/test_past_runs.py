"""The cache and right-sizing, on a Slurm that enforces memory."""

from tests.airflow.scenarios import scenario
from tests.support.slurm import memory_lab, using


@scenario()
def test_a_cleared_array_reruns_only_what_it_must_and_a_task_settles_on_what_it_needs(scene):
    lab = scene.enter(memory_lab())
    settings = {**lab.settings, "scratch": str(lab.workdir), "poll_interval": 1}
    scene.airflow.add_connection(scene.name, lab.url, password=settings.pop("token"), **settings)
    sized = scene.airflow.trigger("right_sized", conn_id=scene.name, name="sized", little=using(100), much=using(3000))

    def ran():
        words = sorted((scene.folder / "ran").read_text().split())
        (scene.folder / "ran").write_text("")
        return words

    (code := scene.folder / "code").mkdir()
    (code / "lab.py").write_text("FACTOR = 2")
    answer = "python3 -c 'import lab, os; print(lab.FACTOR * len(os.environ[\"sample\"]))' >$GRID_RESULT"
    line = f"echo $sample >>{scene.folder}/ran; {answer}; [ $sample != lung ] || [ -e {scene.folder}/mended ]"
    task = scene.start("cached", line, conn_id=scene.name, code=str(code)).wait("failed")
    assert ran() == ["liver", "lung", "skin"]
    (scene.folder / "mended").touch()
    task.run.wait("failed")
    task.clear()
    assert (task.wait("success", try_number=2).xcom()["result"], ran()) == ([10, 8, 8], ["lung"])
    (code / "lab.py").write_text("FACTOR = 3")
    task.clear()
    assert (task.wait("success", try_number=3).xcom()["result"], ran()) == ([15, 12, 12], ["liver", "lung", "skin"])
    assert "this has changed: the code" in task.log(3)

    sized.wait()
    assert sized.task("settled").xcom()["jobs"][0]["usage"]["memory"] <= 512 * 2**20
    hungry = sized.task("hungry").wait("success", try_number=1).xcom()["jobs"]
    assert (hungry[0]["cause"], hungry[-1]["usage"]["memory"]) == ("out_of_memory", 4 * 2**30)
