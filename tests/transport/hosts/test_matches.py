from gridjobs.launch.matching import note_of
from gridjobs.lifecycle.matches import look
from gridjobs.transport.hosts import staging


async def test_matches_are_listed_and_copied_from_any_host(host, tmp_path):
    work, pattern = tmp_path / "work dir", "it's/*/$a?"
    (work / "it's/sub").mkdir(parents=True)
    for name in ("$a\n", "$ab", "$abc"):
        (work / "it's/sub" / name).write_text(name)
    (work / "it's/sub/$ab").chmod(0o700)
    assert await look(host, str(work), pattern, "family") is None
    (note := work / note_of("family", pattern)).parent.mkdir(parents=True)
    note.touch()
    found = await look(host, str(work), pattern, "family")
    assert (found.size, found.old) == (6, [])
    await staging.fetch_some(host, f"{work}/it's", found.own, str(tmp_path / "back"))
    copies = {path.name: (path.read_text(), path.stat().st_mode & 0o140) for path in (tmp_path / "back/sub").iterdir()}
    assert copies == {"$a\n": ("$a\n", 0o040), "$ab": ("$ab", 0o100)}
