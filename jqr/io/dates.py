"""Dates and durations in text. pandas guesses the formats, and parses them."""

__lazy_modules__ = ["pandas", "pandas.tseries.api"]

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_YEAR, _MONTH, _DAY = r"(1[89]|2[01])\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
# Such as 202401, 20240131, 202401312330 or 31012024. With a gap among them, pandas writes ".0".
DIGITS = rf"({_YEAR}{_MONTH}({_DAY}([0-2]\d([0-5]\d){{0,2}})?)?|{_DAY}{_DAY}{_YEAR})(\.0)?"
ISO = rf"\d{{4}}(-{_MONTH}(-\d\d([T ]\d\d(:\d\d[^AaPp]*)?)?)?|\d{{4}}[T ]\d\d.*)"
DURATION = r"-?(\d+ days?(,? \+?\d+:\d\d:[\d.]+)?|\d+:\d\d:\d\d(\.\d+)?|P(\d+D)?T\d[\d.HMS]+)"
_CLOCK = r"[ T,]+\d\d?:\d\d.*"


def are_months(cells: Sequence[str]) -> bool:
    """Such as 01.2023. With no leading zero it takes three months, since 1.2023 may be a rate."""
    months = {cell.partition(".")[0] for cell in cells}
    clear = len(months) > 2 or any(month.startswith("0") for month in months)
    return clear and all(re.fullmatch(rf"(0?[1-9]|1[0-2])\.{_YEAR}", cell) for cell in cells)


def are_fiscal_years(cells: Sequence[str]) -> bool:
    """Such as 2008-09 and 2009-10, where each year is followed by the next."""
    return len(set(cells)) > 1 and all(
        re.fullmatch(rf"{_YEAR}[-/]\d\d", cell) and (int(cell[:4]) + 1) % 100 == int(cell[5:])
        for cell in cells
    )


def day_formats(cell: str) -> list[str]:
    """The ways to read a cell's date, apart from any time of day."""
    day = re.sub(_CLOCK, "", cell).title()
    long = day if re.search(r"\d{4}", day) else re.sub(r"(?<=[-/. ])\d\d$", r"20\g<0>", day)
    if re.fullmatch(r"\d*[.,]?\d*", day) or len(day) > 40 or not re.search(r"\d{4}", long):
        return []
    with warnings.catch_warnings(action="ignore"):  # pandas warns if it overrules `dayfirst`.
        found = [guess_datetime_format(long, dayfirst) or "" for dayfirst in (True, False)]
    # Nobody writes the day between the year and the month, nor the month first before a dot.
    found = [way for way in found if re.search("%[mbB]", way) and not re.match(r"%Y.%d|%m\.", way)]
    return [way if long == day else way.replace("%Y", "%y") for way in found]


def _parsed(text: "pd.Series", way: str) -> np.ndarray:
    dates = pd.to_datetime(text.mask(text.isin(["now", "today"])), "coerce", utc=True, format=way)
    return np.asarray(dates.dt.tz_localize(None), "M8[us]")


def _span(dates: np.ndarray) -> np.timedelta64:
    return np.nanmax(dates) - np.nanmin(dates) if (dates == dates).any() else np.timedelta64(0, "D")


def as_told(cells: "Sequence[str] | pd.Series", way: str) -> np.ndarray:
    """Without a year it is 1900, as in C. A spreadsheet leaves out the time at midnight."""
    text = pd.Series(cells)
    way, text = (way, text) if re.search("%[YyGcx]", way) else (f"%Y {way}", "1900 " + text)
    try:
        timed, midnight = (_parsed(text, own) for own in (way, re.sub(" %[HI]:.*", "", way)))
    except (ValueError, re.error) as error:
        raise ValueError(f"--date-format cannot be used: {error}.") from None
    return np.where(np.isnat(timed), midnight, timed)


def readings(text: "pd.Series", some: Sequence[str]) -> dict[str, np.ndarray]:
    """The dates in UTC, with NaT for misfits, by each format that `some` of the cells suggest."""
    if sizes := {len(cell.removesuffix(".0")) for cell in some if re.fullmatch(DIGITS, cell)}:
        text, size = text.str.removesuffix(".0"), max(sizes)
        ways = {"%Y%m%d%H%M%S"[: size - 2]: f"{_YEAR}.*"}
        ways |= dict.fromkeys(["%d%m%Y", "%m%d%Y"] * (size == 8), f".*{_YEAR}")
        text = text.where(text.str.len() == size)  # pandas would read 2024131 as a date.
        return {way: _parsed(text.where(text.str.fullmatch(own)), way) for way, own in ways.items()}
    if are_months(some):
        return {"%m.%Y": _parsed(text, "%m.%Y")}
    # pandas would take UTC+2 for two hours behind, as POSIX does.
    text = text.str.replace(r" ?(?:UTC|GMT) ?([-+]|$)", r"\1", regex=True)
    formats = sorted({way for cell in some for way in day_formats(cell)})
    if not formats or 2 * sum(bool(re.fullmatch(ISO, cell)) for cell in some) > len(some):
        return {"ISO8601": _parsed(text.where(text.str.len() > len("2024.5")), "ISO8601")}
    # Days and times of day repeat where their pairs do not, and pandas parses each one once.
    day = text.str.replace(_CLOCK, "", regex=True)
    clock = "1970-01-01 " + text.str.replace("^[^:]*([ T,]|$)", "", regex=True)
    time = _parsed(clock, "mixed") - np.datetime64(0, "us")
    found = {way: _parsed(day, way) + time for way in formats}
    # A short year may come first. That is rare without dashes, so there it must span less time.
    for way in filter(re.compile(r"%[dm].%[dm].%y").fullmatch, formats):
        rival = way[2].join(["%y", "%m", "%d"])
        dates = _parsed(day, rival) + time
        if way[2] == "-" or _span(dates) < _span(found[way]):
            found[rival] = dates
    return found


def durations(text: "pd.Series") -> np.ndarray:
    """As timedelta64, with NaT for a cell unlike 1:30:00, 2 days 01:30:00 and PT1H30M."""
    return pd.to_timedelta(text.where(text.str.fullmatch(DURATION)), errors="coerce").to_numpy()
