"""Races whose budgets are shares of the plain step's measured memory."""

from fractions import Fraction

from harness import MIB, Contender, race


def share(text):
    if text != "min" and not 0 < Fraction(text) <= 1:
        raise ValueError(text)
    return text


def plain_contender(builder, backend, train=None):
    plain = Contender(builder, None, backend, train)
    plain.step()  # The budgets follow from its memory, which JAX shows from the second step on.
    plain.result.seconds.clear()
    return plain


def budget_for(share, plain):
    if share == "min":
        return share
    return plain.result.resident + int(Fraction(share) * plain.result.step_memory)


def start(label, builder, prepare, backend, train=None, is_metered=True):
    """Return a contender after its first step, or None if lowtide refuses its budget."""
    try:
        return Contender(builder, prepare, backend, train, is_metered)
    except RuntimeError as error:
        if not str(error).startswith("BudgetError"):
            raise
        print(f"{label} is refused: {' '.join(str(error).split())[:300]}", flush=True)


def print_race(title, plain, entries, backend, rounds):
    """Race the plain step against each (label, builder, prepare), and print their table."""
    # First steps are timed, so each contender starts alone.
    started = [("plain", plain), *((entry[0], start(*entry, backend)) for entry in entries)]
    print_started(title, started, rounds)


def print_started(title, started, rounds):
    """Race each (label, contender) that has not been refused. The first is the plain step."""
    plain = started[0][1]
    labels, contenders = zip(*(pair for pair in started if pair[1]), strict=True)
    results = race(contenders, rounds)
    print(f"{title}, measured over {rounds} round(s)\n")
    print("| Tool | Step memory | Of plain | Step time | Estimate | First step | Peak / budget |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for label, result in zip(labels, results, strict=True):
        print("|", " | ".join([label, *cells(result, plain.result)]), "|")
    print(flush=True)


def cells(result, plain):
    """Return the figures of a row: in seconds for the plain step, and as ratios for the others."""
    memory = f"{result.step_memory / MIB:.0f} MiB"
    if result is plain:
        return [memory, "", f"{plain.median:.2f} s", "", f"{plain.first_seconds:.1f} s", ""]
    return [
        memory,
        f"1/{plain.step_memory / result.step_memory:.1f}" if result.step_memory > 0 else "",
        f"{result.median / plain.median:.2f}x",
        f"{1 + result.announced:.2f}x" if result.budget else "",
        f"{result.first_seconds / plain.first_seconds:.2f}x",
        f"{result.peak / result.budget:.0%}" if result.budget else "",
    ]
