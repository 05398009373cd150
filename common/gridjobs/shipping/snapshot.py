"""A project's files as they are now, in one archive that is named by its content."""

from __future__ import annotations

import codecs
import fnmatch
import gzip
import hashlib
import io
import os
import re
import stat
import tarfile
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from gridjobs.model import Size
from gridjobs.model.errors import InvalidSpec
from gridjobs.model.patterns import takes

MAX_BYTES = 200 * 2**20
MAX_FILES = 20_000
# In the task's folder: what was unpacked there, and its digest. The digest is unpacked last.
LIST, NAME = ".gridjobs/code1/files", ".gridjobs/code1/digest"
_NEVER = GitIgnoreSpec.from_lines(
    [
        *(".git", ".env", ".env.*", "__pycache__/", "*.pyc", ".ipynb_checkpoints/"),
        *(".gridjobs/", ".gridjobs-*", ".grid.*/", "slurm-[0-9]*.out"),
    ]
)
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
# A file that has changed this recently may change again without getting another time.
_SETTLED_SECONDS = 2
_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]
_File = tuple[str, Path, os.stat_result]
_last: list[tuple[object, Snapshot]] = []


@dataclass(frozen=True)
class Snapshot:
    """`archive` is a tar.gz, and `sources` are the real paths of the files in it."""

    digest: str
    archive: bytes = field(repr=False)
    sources: frozenset[str] = field(repr=False)


def take(paths: Sequence[str], leave_out: Collection[str] = (), matched: Collection[str] = ()) -> Snapshot:
    """`leave_out` holds patterns of absolute paths. So does `matched`, but those are read as an output's are."""
    try:
        files = _listed(paths, leave_out, matched)
        signature = [(name, path, info.st_size, info.st_mtime_ns, info.st_ctime_ns) for name, path, info in files]
        for known, snapshot in _last[:]:
            if known == signature:
                return snapshot
        began, snapshot = time.time(), _packed(files)
    except OSError as error:
        raise InvalidSpec(f"code: cannot read {error.filename}: {error.strerror}") from None
    if all(info.st_ctime < began - _SETTLED_SECONDS for _, _, info in files):
        _last[:] = [(signature, snapshot)]
    return snapshot


def _listed(paths: Sequence[str], leave_out: Collection[str], matched: Collection[str]) -> list[_File]:
    exact = {pattern for pattern in leave_out if "*" not in pattern}
    patterns = set(leave_out) - exact

    def walk(folder: Path, inside: str, rules: _Rules, above: tuple[Path, ...]) -> Iterator[_File]:
        rules += _rules_in(folder)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path, is_folder, real = Path(entry.path), entry.is_dir(), os.path.realpath(entry.path)
            if _is_ignored(path, is_folder, rules) or real in exact or any(fnmatch.fnmatch(real, p) for p in patterns):
                continue
            if any(takes(pattern, real) for pattern in matched):
                continue
            if entry.is_file():
                yield inside + entry.name, path, entry.stat()
            elif is_folder and Path(real) not in above and not any((path / s).exists() for s in _ENVIRONMENT_SIGNS):
                yield from walk(path, f"{inside}{entry.name}/", rules, (*above, Path(real)))

    files: dict[str, _File] = {}
    for given in paths:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        found: Iterator[_File] = iter([(path.name, path, path.stat())])
        if path.is_dir():
            is_top = os.path.basename(given.rstrip("/")) == "." or not (paths[1:] or (path / "__init__.py").exists())
            found = walk(path, "" if is_top else f"{path.name}/", _rules_above(path), (path.resolve(),))
        for file in found:
            if files.setdefault(file[0], file)[1] != file[1]:
                raise InvalidSpec(f"code: {files[file[0]][1]} and {file[1]} would both be {file[0]} in the job")
            if len(files) > MAX_FILES:
                raise InvalidSpec(
                    f"code: {path} holds more than the limit of {MAX_FILES:,} files, such as {file[1]}; "
                    "name what is not code in .gitignore"
                )
    _check_size(paths, list(files.values()))
    return sorted(files.values(), key=lambda file: file[0])


def _check_size(paths: Sequence[str], files: list[_File]) -> None:
    if not files:
        raise InvalidSpec(f"code: {', '.join(paths)} holds no file, or only ignored ones")
    if (size := sum(info.st_size for _, _, info in files)) > MAX_BYTES:
        largest = sorted(files, key=lambda file: -file[2].st_size)[:5]
        raise InvalidSpec(
            f"code comes to {Size(size).rounded}, and the limit is {Size(MAX_BYTES)}. The largest files are "
            f"{', '.join(f'{name} ({Size(info.st_size).rounded})' for name, _, info in largest)}; "
            "name data in .gitignore, and give it as inputs"
        )


def _rules_in(folder: Path) -> _Rules:
    files = (file for name in (".git/info/exclude", ".gitignore") if (file := folder / name).is_file())
    lines = [line for file in files for line in file.read_text("utf-8-sig", "surrogateescape").splitlines()]
    # As the walk never enters what is ignored, this means the same, and does not take in the folder itself.
    lines = [re.sub(r"/\*\*(/?)$", r"/**/*\1", line) for line in lines]
    return ((folder, GitIgnoreSpec.from_lines(filter(_is_rule, lines))),) if lines else ()


def _is_rule(line: str) -> bool:
    """Git passes over a malformed line."""
    try:
        return bool(GitIgnoreSpec.from_lines([line]).patterns)
    except ValueError:
        return False


def _rules_above(folder: Path) -> _Rules:
    """A repository's rules count from its root, unless they ignore the very folder that was asked for."""
    root = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    rules = tuple(rule for parent in folder.parents[::-1] if parent.is_relative_to(root) for rule in _rules_in(parent))
    return () if _is_ignored(folder, True, rules) else rules


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    slash = "/" * is_folder
    if _NEVER.match_file(path.name + slash):
        return True
    verdicts = (spec.check_file(f"{path.relative_to(folder)}{slash}").include for folder, spec in rules[::-1])
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _runnable(name: str, data: bytes) -> bytes:
    """No shell runs a script that has a BOM or CRLF line ends."""
    text = data.removeprefix(codecs.BOM_UTF8)
    if not (text.startswith(b"#!") or name.endswith((".sh", ".bash"))) or b"\0" in text:
        return data
    return text.replace(b"\r\n", b"\n") if text.partition(b"\n")[0].endswith(b"\r") else text


def _packed(files: list[_File]) -> Snapshot:
    archive, digest = io.BytesIO(), hashlib.sha256()
    with gzip.GzipFile(fileobj=archive, mode="wb", compresslevel=3, mtime=0) as packed:  # noqa: SIM117
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:

            def add(name: str, data: bytes, mode: int = 0o644) -> None:
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(data), mode
                tar.addfile(member, io.BytesIO(data))

            for name, path, info in files:
                data = _runnable(name, path.read_bytes())
                mode = (0o755 if info.st_mode & stat.S_IXUSR else 0o644) & (0o777 if info.st_mode & 0o044 else 0o700)
                digest.update(b"%s\0%d\0%d\0%s" % (os.fsencode(name), mode & stat.S_IXUSR, len(data), data))
                add(name, data, mode)
            add(LIST, b"".join(b"./%s\0" % os.fsencode(name) for name, _, _ in files))
            add(NAME, digest.hexdigest().encode())
    return Snapshot(digest.hexdigest(), archive.getvalue(), frozenset(os.path.realpath(path) for _, path, _ in files))
