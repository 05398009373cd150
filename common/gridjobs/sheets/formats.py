"""A value as Excel shows it in English, for the usual formats of numbers, dates and times. Others raise ValueError."""

from __future__ import annotations

import functools
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import pairwise

# Excel shows these two by the reader's region, which the file does not hold.
_REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_SIGN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|AM/PM|E[+-]0+|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.IGNORECASE)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=700, rounding=ROUND_HALF_UP)


def shown(value: object, code: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        # Excel shows at most 15 digits, so 0.1 + 0.2 is 0.3.
        return _number(Decimal(value if isinstance(value, int) else f"{value:.15g}"), _sections(code))
    if isinstance(value, date | time | timedelta):
        return _moment(value, _sections(_REGIONAL.get(code, code))[0])
    return str(value)


@functools.lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """Return the signs of the format's parts: for positive numbers, negative ones and zero."""
    sections: list[list[str]] = [[]]
    for sign in _SIGN.findall(code or "General"):
        if sign == ";":
            sections.append([])
        elif not _COLOUR.fullmatch(sign):
            sections[-1].append(sign)
    return sections


def _literal(sign: str) -> str:
    if sign.startswith("[$"):
        return sign[2:-1].partition("-")[0]
    if sign.startswith("[") or sign in _DIGITS:
        raise ValueError(sign)
    return {'"': sign[1:-1], "\\": sign[1:], "_": "", "*": ""}.get(sign[0], sign) if sign[1:] else sign


def _number(value: Decimal, sections: list[list[str]]) -> str:
    own = 1 if value < 0 else 2 if value == 0 else 0
    own = own if own < len(sections) and "@" not in sections[own] else 0
    signs, minus, value = sections[own], "-" * (value < 0 and not own), abs(value)
    if not (places := [place for place, sign in enumerate(signs) if sign in _DIGITS]):
        general = f"{value.normalize():f}" if not value or -10 < value.adjusted() < 21 else f"{value.normalize():E}"
        return minus + "".join(general if sign.lower() in ("general", "@") else _literal(sign) for sign in signs)
    if "/" in signs:
        raise ValueError("a fraction")
    value *= 100 ** signs.count("%")
    point = signs.index(".") if "." in signs else places[-1] + 1
    whole, after = signs[:point], signs[point + 1 :] if "." in signs else signs[point:]
    decimals = [sign for sign in after if sign in _DIGITS]
    value /= 1000 ** after.count(",")
    step, power = Decimal(1).scaleb(-len(decimals)), 0
    if any(sign.upper().startswith(("E+", "E-")) for sign in after) and value:
        if sum(sign in _DIGITS for sign in whole) != 1:
            raise ValueError("engineering notation")
        power = Context(prec=len(decimals) + 1, rounding=ROUND_HALF_UP).plus(value).adjusted()
    rounded = value.scaleb(-power).quantize(step, context=_EXACT)
    integer, _, fraction = f"{rounded:f}".partition(".")
    fraction = fraction.rstrip("0").ljust("".join(decimals).rfind("0") + 1, "0")
    return minus * bool(rounded) + _integer(integer, whole) + "." * ("." in signs) + fraction + _suffix(after, power)


def _integer(digits: str, signs: list[str]) -> str:
    """Fill the digits in from the right, as in 000-000."""
    places = [place for place, sign in enumerate(signs) if sign in _DIGITS]
    digits = digits.lstrip("0").zfill(signs.count("0"))
    if "," in signs:
        digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    pieces = []
    for place, sign in reversed(list(enumerate(signs))):
        if sign in _DIGITS:
            rest = "" if place == places[0] else digits[:-1]
            pieces.append(digits[len(rest) :])
            digits = rest
        elif sign != ",":
            pieces.append(_literal(sign))
    return "".join(reversed(pieces)) + digits


def _suffix(signs: list[str], power: int) -> str:
    def text(sign: str) -> str:
        if sign.upper().startswith(("E+", "E-")):
            return sign[0] + ("-" if power < 0 else sign[1].strip("-")) + str(abs(power)).zfill(len(sign) - 2)
        return _literal(sign)

    return "".join(text(sign) for sign in signs if sign not in (*_DIGITS, ","))


def _moment(value: date | time | timedelta, signs: list[str]) -> str:
    start = datetime.fromisoformat("1899-12-31")
    if isinstance(value, timedelta):
        if value < timedelta():
            raise ValueError("a negative time")
        moment = start + value
    elif isinstance(value, time):
        moment = datetime.combine(start, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [sign.lower() for sign in signs]
    if codes == ["general"]:
        return str(value)
    if "0" not in codes:
        moment += timedelta(milliseconds=500)
    seconds, fraction = int((moment - start).total_seconds()), iter(f"{moment.microsecond:06}")
    units = [(place, code.strip("[]")[0]) for place, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+\]?", code)]
    # An m means minutes after hours and before seconds.
    minutes = {later for (_, one), (later, other) in pairwise(units) if one + other == "hm"}
    minutes |= {earlier for (earlier, one), (_, other) in pairwise(units) if one + other == "ms"}
    hour = (moment.hour % 12 or 12) if "am/pm" in codes else moment.hour
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    names = {"m": _MONTHS.split()[moment.month - 1], "d": _DAYS.split()[moment.weekday()]}

    def text(place: int, code: str) -> str:
        if re.fullmatch(r"\[(h+|m+|s+)\]", code):
            return str(seconds // {"h": 3600, "m": 60, "s": 1}[code[1]]).zfill(len(code) - 2)
        if code[0] == "y":
            return f"{moment.year:04}"[0 if len(code) > 2 else 2 :]
        if code[0] in names and len(code) > 2:
            return names[code[0]][: {3: 3, 5: 1}.get(len(code))]
        if code[0] in numbers:
            return str(moment.minute if place in minutes else numbers[code[0]]).zfill(len(code))
        if code == "am/pm":
            return "AM" if moment.hour < 12 else "PM"
        return next(fraction, "0") if code == "0" else _literal(signs[place])

    return "".join(text(place, code) for place, code in enumerate(codes))
