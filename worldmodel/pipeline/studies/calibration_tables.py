"""The tables and the figure of `study calibration`, from its records."""

import polars as pl
from matplotlib.figure import Figure

KEYS = ["process", "episodes", "target", "annotations"]
TRUTH, BETTER = pl.col("truth"), pl.col("verdict") == "better"


def _covered(name: str) -> pl.Expr:
    """Null where there is no interval."""
    return pl.when(pl.col(f"{name}_low").is_not_null()).then(
        TRUTH.is_between(f"{name}_low", f"{name}_high")
    )


def _width(name: str) -> pl.Expr:
    return pl.col(f"{name}_high") - pl.col(f"{name}_low")


def _rmse(name: str, among: pl.Expr | None = None) -> pl.Expr:
    error = pl.col(f"{name}_value") - TRUTH
    return ((error if among is None else error.filter(among)) ** 2).mean().sqrt()


def tabulate(records: pl.DataFrame) -> pl.DataFrame:
    """One row for each kind of replication."""
    return (
        records.group_by(KEYS)
        .agg(
            n=pl.len(),
            gain=(TRUTH - pl.col("logged_truth")).mean(),
            better=BETTER.sum(),
            intervals=_covered("primary").count(),
            covered=_covered("primary").sum(),
            width=_width("primary").median(),
            intervals_c_pdis=_covered("c_pdis").count(),
            covered_c_pdis=_covered("c_pdis").sum(),
            width_c_pdis=_width("c_pdis").median(),
            **{f"rmse_{n}": _rmse(n) for n in ("primary", "wdr", "oracle", "wis", "is", "c_pdis")},
        )
        .sort(KEYS)
    )


def summarise(records: pl.DataFrame) -> pl.DataFrame:
    """The same pooled over sizes and targets, with a column for each process."""
    target, kind = pl.col("target"), pl.col("annotations")
    plain, no_better = kind == "none", pl.col("logged_truth") + 1e-9 >= TRUTH
    given, is_sepsis = plain & (target != "learned"), pl.col("process") == "sepsis"
    certain = plain & is_sepsis & target.is_in(["noiseless", "optimum", "learned"])
    near = plain & is_sepsis & (target == "10% random") & (pl.col("episodes") == 3000)

    def count(flags: pl.Expr, among: pl.Expr) -> list[pl.Expr]:
        return [flags.filter(among).sum(), flags.filter(among).count()]

    def by_choice(figure: pl.Expr) -> list[pl.Expr]:
        return [figure.filter(kind == choice).median() for choice in ("chosen", "random")]

    counts = {
        "Intervals that cover the truth": count(_covered("primary"), plain),
        "The same, for learned policies": count(_covered("primary"), plain & ~given),
        "Judgements with no interval": count(_covered("primary").is_null(), plain),
        "Policies that are no better, called better": count(BETTER, plain & no_better),
        "The same, with annotations biased by N(2, 1)": count(BETTER, kind == "biased"),
        "The 10%-random clinician, called better from 3,000 episodes": count(BETTER, near),
        "With annotate's choice, the verdict's interval covers": count(
            _covered("primary"), kind == "chosen"
        ),
        "With annotate's choice, C-PDIS's covers": count(_covered("c_pdis"), kind == "chosen"),
    }
    pairs = {
        "RMSE of the primary estimator, and of WDR given the truth": [
            _rmse(name, given) for name in ("primary", "oracle")
        ],
        "RMSE of the primary estimator and WIS, on deterministic policies": [
            _rmse(name, certain) for name in ("primary", "wis")
        ],
        "RMSE of C-PDIS with every action annotated, and of IS": [
            _rmse(name, kind == "all") for name in ("c_pdis", "is")
        ],
        "Median width of C-PDIS's interval: annotate's choice, random": by_choice(_width("c_pdis")),
        "Median width of the verdict's interval, likewise": by_choice(_width("primary")),
    }
    columns = {"Measure": [*counts, *pairs]}
    for (process,), part in sorted(records.partition_by("process", as_dict=True).items()):
        cells = [
            part.select(first=first, second=second).row(0)
            for first, second in (counts | pairs).values()
        ]
        columns[str(process)] = [
            "" if not b else f"{a} of {b}" if isinstance(b, int) else f"{a or 0:.3f}, {b:.3f}"
            for a, b in cells
        ]
    return pl.DataFrame(columns)


def figure(table: pl.DataFrame) -> Figure:
    labels = [", ".join(map(str, row)) for row in table.select(KEYS).iter_rows()]
    drawn = Figure(figsize=(8, 1 + 0.22 * len(labels)), layout="constrained")
    axes = drawn.subplots()
    axes.plot(table["covered"] / table["intervals"], labels, "o", label="Interval covers the truth")
    axes.plot(table["better"] / table["n"], labels, "x", label="Called better")
    axes.axvline(0.95, color="grey", linewidth=0.8)
    axes.set(xlim=(-0.02, 1.02), xlabel="Share of replications")
    axes.invert_yaxis()
    drawn.legend(loc="outside upper center", ncols=2)
    return drawn
