"""Reads `#SBATCH` lines as sbatch does, and writes them."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gridjobs.backends.slurm.sbatch import options as table
from gridjobs.backends.slurm.sbatch.options import Options
from gridjobs.model import MAX_SCRIPT_BYTES, as_source
from gridjobs.model.errors import InvalidSpec

MAX_HEADER_CHARACTERS = 256_000
_MAX_WARNINGS = 20
# sbatch looks for other schedulers' directives until it has passed this many commands.
_FOREIGN_REACH = 100
_SPACE = " \t\r\v\f"
_DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM)(.*)", re.DOTALL)
_ALMOST = re.compile(r"(\s*)#([\s!]*)(SBATCH)\s+-", re.IGNORECASE)
_SEPARATOR = re.compile(r"\s*(?:hetjob|packjob)(?:\s|$)", re.IGNORECASE | re.ASCII)
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"


@dataclass(frozen=True)
class Header:
    """The options of each component, of which a plain job has one, and what sbatch passes over in silence."""

    components: tuple[Options, ...]
    warnings: tuple[str, ...] = ()


class _Line(NamedTuple):
    number: int
    text: str

    def refusal(self, problem: object) -> InvalidSpec:
        return InvalidSpec(f"Invalid job script: line {self.number} ({self.text.strip()[:120]}): {problem}")


class _Word(NamedTuple):
    text: str
    line: _Line


def read_header(script: str) -> Header:
    """Read a script's options. A BOM, CRLF line ends and blank lines on top are mended first."""
    header = _read(script)
    return Header(tuple(dict(options) for options in header.components), header.warnings)


@functools.lru_cache(maxsize=8)
def _read(script: str) -> Header:
    try:
        text = as_source(script, MAX_SCRIPT_BYTES)
    except ValueError as error:
        raise InvalidSpec(f"Invalid job script: it {error}") from None
    groups: list[list[_Word]] = [[]]
    warnings: list[str] = []
    foreign: _Line | None = None
    commands = first_command = length = 0
    for line in map(_Line._make, enumerate(text.split("\n"), 1)):
        directive = _DIRECTIVE.match(line.text)
        if directive and not commands:
            if (length := length + len(line.text)) > MAX_HEADER_CHARACTERS:
                raise line.refusal(f"the #SBATCH lines are longer than {MAX_HEADER_CHARACTERS:,} characters in all")
            rest = directive[1]
            if separator := _SEPARATOR.match(rest):
                groups.append([])
                rest = rest[separator.end() :]
            words = [_Word(word, line) for word in _split(rest, line)]
            groups[-1].extend(words)
            if any(re.search(r"\$[A-Za-z{]", word.text) for word in words):
                warnings.append(f"line {line.number}: sbatch expands no variables, so the $ is taken as it stands")
        elif almost := _ALMOST.match(line.text):
            warnings.append(f"line {line.number} is ignored, as by sbatch: {_why_ignored(almost, first_command)}")
        elif re.match(r"#(PBS|BSUB)\s+-", line.text) and commands < _FOREIGN_REACH:
            foreign = foreign or line
        elif line.text.lstrip(_SPACE)[:1] not in ("", "#"):
            commands += 1
            first_command = first_command or line.number
    components = tuple(_parse(deque(words)) for words in groups)
    if foreign and "ignore-pbs" not in components[0]:
        raise foreign.refusal(
            "sbatch would translate this line and gridjobs does not; write it as #SBATCH, or add '#SBATCH --ignore-pbs'"
        )
    return Header(components, tuple(warnings[:_MAX_WARNINGS]))


def _why_ignored(almost: re.Match[str], first_command: int) -> str:
    if first_command:
        return f"#SBATCH lines must come before the first command, which is on line {first_command}"
    if almost[1]:
        return "#SBATCH must start in the first column"
    return "write #SBATCH with nothing after the #" if almost[2] else "write #SBATCH in capitals"


def _split(text: str, line: _Line) -> Iterator[str]:
    """Split into words. Unlike in a shell, # starts a comment anywhere, and a backslash works inside any quotes."""
    word, quote, begun = "", "", False
    characters = iter(text)
    for character in characters:
        if character == "\\":
            character = next(characters, "")
            if quote or character == " " or character not in _SPACE:
                word += character
                continue
        if quote:
            quote, word = ("", word) if character == quote else (quote, word + character)
        elif character == "#":
            break
        elif character in _SPACE:
            if begun and not word:
                return  # An empty word ends the line for sbatch.
            if word:
                yield word
            word, begun = "", False
        elif character in "\"'":
            quote, begun = character, True
        else:
            word += character
    if quote:
        raise line.refusal(f"the quote {quote} is not closed")
    if word:
        yield word


def _parse(words: deque[_Word]) -> Options:
    options: Options = {}
    last: tuple[str, _Line] | None = None
    while words:
        word = words.popleft()
        try:
            if word.text == "--" and not words:
                break
            _check_characters(word.text)
            if not word.text.startswith("-") or not word.text.strip("-"):
                raise ValueError(_stray(word, words, last[0] if last and last[1] is word.line else None, options))
            for name, value in (_long if word.text.startswith("--") else _short)(word.text):
                if value is True and name in table.KNOWN - table.FLAGS - table.VALUE_OPTIONAL:
                    value = _next_value(words, word)
                table.put(options, name, value)
                last = name, word.line
        except ValueError as error:
            if words and words[0].line is word.line and word.text.endswith("="):
                raise word.line.refusal(f"{error}; put no space after the =") from None
            raise word.line.refusal(error) from None
    return options


def _next_value(words: deque[_Word], option: _Word) -> str | Literal[True]:
    # sbatch would take the next line's option for the value, and so lose both.
    if not words or (words[0].line is not option.line and words[0].text.startswith("-")):
        return True
    if words[0].text == "=" and len(words) > 1 and words[1].line is option.line:
        raise ValueError(f"put no spaces around the =, as in {option.text}={words[1].text}")
    return words.popleft().text


def _check_characters(word: str) -> None:
    name = word.partition("=")[0]
    if re.match(f"(-?|--[^=]*)[{_DASHES}]", word):
        bare = re.sub(f"[{_DASHES}]", "-", name).lstrip("-")
        mend = ("--" if len(bare) > 1 else "-") + bare
        raise ValueError(f"{name!r} has a typographic dash, as word processors write; type {mend} with plain hyphens")
    if "\xa0" in name and (word[0] == "\xa0" or word.startswith("--") or word[2:3] == "\xa0"):
        raise ValueError("it holds a no-break space, as web pages do; type a plain space")


def _stray(word: _Word, rest: deque[_Word], before: str | None, options: Options) -> str:
    problem = f"{word.text!r} is not an option"
    if word.text.partition("=")[0] in table.KNOWN and (before is None or "=" in word.text):
        return f"{problem}; write --{word.text}"
    if word.text == ":":
        return f"{problem}; between the components of a heterogeneous job, write '#SBATCH hetjob'"
    if before is None:
        return f"{problem}; to make the line a comment, start it with ##"
    if before in table.FLAGS:
        return f"{problem}, and --{before} takes no value; start a comment with #"
    if not isinstance(value := options.get(before), str):
        return f"{problem}; join a value to its option, as in --{before}={word.text}"
    more = [other.text for other in rest if other.line is word.line and not other.text.startswith("-")]
    whole = " ".join([value, word.text, *more])[:120]
    return f'{problem}; put quotes around a value with spaces, as in --{before}="{whole}", or start a comment with #'


def _long(word: str) -> Iterator[tuple[str, str | Literal[True]]]:
    name, equals, value = word[2:].partition("=")
    names = (*table.OWN, *table.ALIASES)
    if name not in table.KNOWN and name not in table.ALIASES:
        fits = sorted({table.ALIASES.get(known, known) for known in names if known.startswith(name)})
        if name and len(fits) > 1:
            raise ValueError(f"--{name} is short for several options; write one of --{', --'.join(fits)}")
        if len(fits) == 1:
            name = fits[0]
        elif meant := table.near_miss(name):
            raise ValueError(f"sbatch has no option --{name}; write --{meant}")
        elif not table.PLUGIN_NAME.fullmatch(name):
            raise ValueError(f"sbatch has no option --{name[:80]}")
        # Any other name may come from one of the site's plugins, so it is left for sbatch to judge.
    yield table.ALIASES.get(name, name), value if equals else True


def _short(word: str) -> Iterator[tuple[str, str | Literal[True]]]:
    name = word[1:].partition("=")[0]
    if name in table.KNOWN or name in table.ALIASES:
        raise ValueError(f"a long option needs two hyphens; write -{word}")
    for position, letter in enumerate(word[1:], 2):
        if letter not in table.SHORT:
            raise ValueError(f"sbatch has no option -{letter}")
        if table.SHORT[letter] not in table.FLAGS:
            yield table.SHORT[letter], word[position:] or True
            return
        yield table.SHORT[letter], True


def to_directives(components: Sequence[Options]) -> list[str]:
    """Return the `#SBATCH` lines that sbatch reads as these options."""
    lines = []
    for options in components:
        lines.append("#SBATCH hetjob")
        for word in table.to_words(options):
            plain = re.fullmatch(r"[^\s\"'#\\]*", word)
            lines.append(f"#SBATCH {word}" if plain else '#SBATCH "' + re.sub(r'["\\]', r"\\\g<0>", word) + '"')
    return lines[1:]
