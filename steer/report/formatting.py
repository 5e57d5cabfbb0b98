"""Values as escaped, single-line text."""

from collections.abc import Mapping

from steer.report.escaping import escape_line, escape_token

_MAX_ONE_DECIMAL_FRACTION = 0.0995  # a larger fraction rounds to 10% or more


def format_number(value: float) -> str:
    """About three significant digits."""
    magnitude = abs(value)
    if 0 < magnitude < 0.001:
        return f"{value:.0e}"
    for lower_bound, decimals in ((100, 0), (10, 1), (1, 2)):
        if magnitude >= lower_bound:
            return f"{value:,.{decimals}f}"
    return f"{value:.3f}"


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if 0 < fraction < _MAX_ONE_DECIMAL_FRACTION else f"{fraction:.0%}"


def format_percentages(fractions: Mapping[str, float]) -> str:
    return format_value({name: format_percent(fraction) for name, fraction in fractions.items()})


def format_position(position: int, token: str) -> str:
    return f"{position} {escape_token(token)}"


def format_value(value: object) -> str:
    """The default format, selected by the type of `value`."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return format_number(value)
        case int():
            return f"{value:,}"
        case Mapping():
            return ", ".join(f"{escape_line(name)} {format_value(item)}" for name, item in value.items())
        case list() | tuple():
            return "; ".join(map(format_value, value))
        case _:
            return escape_line(str(value))


def format_fields(separator: str = ": ", /, **values: object) -> list[str]:
    """A `name: value` string for each value that is not None."""
    return [
        f"{name.replace('_', ' ')}{separator}{format_value(value)}"
        for name, value in values.items()
        if value is not None
    ]
