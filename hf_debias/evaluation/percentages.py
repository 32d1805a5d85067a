"""Rounds percentages so that only exact values are shown as 0 or 100."""

MAX_DECIMALS = 6
MAX_PRINTED_DECIMALS = 2


def round_percentage(percentage: float, decimals: int) -> float:
    """Round to `decimals` digits, or to as many more as distinguish the value from 0 and 100.

    Args:
        percentage: A value on the scale of 0 to 100.
        decimals: The minimum precision.

    Returns:
        The rounded value. It is 0 or 100 only if `percentage` is, to `MAX_DECIMALS` digits.
    """
    candidates = (round(percentage, digits) for digits in range(decimals, MAX_DECIMALS + 1))
    return next((value for value in candidates if value not in (0, 100)), round(percentage, decimals) + 0.0)


def format_percentage(percentage: float, decimals: int = 1) -> str:
    """Format a percentage for display, without the percent sign.

    Args:
        percentage: A value on the scale of 0 to 100.
        decimals: The minimum precision.

    Returns:
        Text such as "87.5", "99.96", ">99.99" or "<0.01".
    """
    rounded = round_percentage(percentage, decimals)
    for digits in range(decimals, MAX_PRINTED_DECIMALS + 1):
        if round(rounded, digits) == rounded:
            return f"{rounded:.{digits}f}"
    return ">99.99" if rounded > 50 else "<0.01"
