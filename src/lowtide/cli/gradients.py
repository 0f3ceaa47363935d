"""`lowtide gradients`: input gradients from file to file, and the columns ranked by them."""

import argparse
import csv
import time
from collections.abc import Sequence
from typing import Any

from lowtide.budget import parse_budget
from lowtide.notices import say
from lowtide.reports.render.text import in_columns

_BAR = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a .keras or .h5 file, or module:function")
    add("data", help="a .npy, Parquet, CSV or HDF5 file of rows, or a folder of Parquet files")
    add(
        "-o",
        "--out",
        metavar="FILE",
        help="a .npy, .parquet or .csv file to write; run again to resume. Without it, only rank",
    )
    add(
        "--output",
        type=_output,
        metavar="INDEX|NAME",
        help="what to differentiate, such as 2, price or digits,7 (default: every output value)",
    )
    names: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "A,B"}
    add("--columns", **names, help="the model's columns in order, by name or position from 0")
    add("--drop", **names, help="columns to leave out, such as ids and labels")
    add("--top", type=int, default=20, metavar="N", help="columns to list; 0 for all (default: 20)")
    add("--budget", default="auto", help="memory to add at most, such as 500MB (default: auto)")
    add("--batch-size", type=int, metavar="ROWS", help="default: the quickest within the budget")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")
    add("--dataset", metavar="NAME", help="the one to read, if an HDF5 file has several")
    add = parser.add_argument_group("CSV files whose first lines leave it open").add_argument
    add("--delimiter", type=_delimiter, metavar="CHARACTER", help="or tab, or space")
    add("--decimal", choices=".,", metavar=".|,", help="the decimal mark")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a line names the columns")
    add("--skip-rows", type=int, metavar="LINES", help="lines above the table")
    add("--encoding", help="default: UTF-8, or what a byte-order mark says")


def run(arguments: argparse.Namespace) -> None:
    from lowtide.cli.loading import load_model
    from lowtide.sensitivity import gradients
    from lowtide.sensitivity.readers.columns import Reading
    from lowtide.sensitivity.readers.sources import checked_file
    from lowtide.sensitivity.subjects import evaluating
    from lowtide.transforms.options import check_count

    # Whatever can be refused without the model is refused before it loads.
    parse_budget(arguments.budget)
    check_count("--top", arguments.top, least=0)
    out, data = gradients.checked_paths(arguments.out), checked_file(arguments.data)
    reading = Reading(
        columns=arguments.columns,
        drop=arguments.drop,
        dataset=arguments.dataset,
        delimiter=arguments.delimiter,
        decimal=arguments.decimal,
        header=arguments.header,
        skip_rows=arguments.skip_rows,
        encoding=arguments.encoding,
    )
    if arguments.model.isidentifier():
        raise ValueError(
            f"{arguments.model!r} is no model file, and a model of that name would have random "
            "weights. Give a .keras or .h5 file, or module:function."
        )
    model = load_model(arguments.model, compile=False)

    began = time.perf_counter()
    with evaluating(model):
        job = gradients.prepare(
            model,
            data,
            reading,
            output=arguments.output,
            budget=arguments.budget,
            batch_size=arguments.batch_size,
            progress=arguments.progress,
        )
        if not any(job.step.connected):
            raise ValueError(gradients.NO_GRADIENT)
        result, *others = job.step.layout.results
        if others:
            raise ValueError(f"The model has {len(others) + 1} outputs. Pick one with --output.")
        tally = job.to_files(gradients.files_for(job.step, out)) if out else job.to_tally()
    for complaint in tally.complaints():
        say(f"warning: {complaint} The ranking leaves them out.")
    if out:
        shape = (tally.rows, *result.shape)
        say(f"wrote {out}: {result.dtype} of shape {shape}, in {time.perf_counter() - began:.1f} s")
    if tally.terms:
        means = [total / tally.terms for total in tally.sums]
        names = job.step.source.parts[0].names or range(len(means))
        title = "column" if len(result.input_shape) < 2 else "last axis"
        print(_ranking(title, names, means, arguments.top or len(means)))


def _ranking(title: str, names: Sequence[Any], means: Sequence[float], top: int) -> str:
    order = sorted(range(len(means)), key=lambda place: -means[place])[:top]
    # A name from a file must not send control codes to the terminal.
    labels = [name if name.isprintable() else ascii(name) for name in map(str, names)]
    rows = [("rank", title, "mean |gradient|", "")]
    for rank, place in enumerate(order, 1):
        bar = "#" * round(_BAR * means[place] / (means[order[0]] or 1))
        rows.append((str(rank), labels[place], f"{means[place]:.6g}", bar))
    lines = in_columns(rows, right=(0, 2))
    if len(means) > top:
        lines.append(f"and {len(means) - top:,} more; --top 0 lists them all")
    return "\n".join(lines)


def _names(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def _output(text: str) -> tuple[int | str, ...]:
    return tuple(int(key) if key.removeprefix("-").isdecimal() else key for key in _names(text))


def _delimiter(text: str) -> str:
    return {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
