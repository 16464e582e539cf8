"""`report.html`: one page that needs no network, in which the user's text stays text."""

from typing import Any

import jinja2
from torch import Tensor
from torch.nn.functional import one_hot

from evaluation.conduct import Steps
from evaluation.evidence import Evidence
from evaluation.report import doses, figures, model_figures, words
from evaluation.report.visited import visited
from worldmodel.dynamics.diagnostics import Diagnostics
from worldmodel.logs.schema import Schema


def render(template: str, results: dict[str, Any], **shown: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {
        "number": words.number,
        "span": words.span,
        "percent": "{:z.0%}".format,
        "share": words.share,
    }
    return templates.get_template(template).render(
        results=results,
        headline=words.headline(results),
        statuses=words.STATUSES,
        estimators=words.ESTIMATOR_NAMES,
        baselines=words.BASELINE_NAMES,
        **shown,
    )


def render_report(
    results: dict[str, Any],
    schema: Schema,
    evidence: Evidence,
    diagnostics: Diagnostics,
    steps: dict[str, Steps],
    severity: str | None,
) -> str:
    episodes = evidence.episodes
    policy, practice = (
        chances[: episodes.n_rows][episodes.acted]
        for chances in (evidence.policy, evidence.logs.practice)
    )
    counts = episodes.action[episodes.acted].bincount(minlength=schema.n_actions)
    if severity:
        place = [feature.name for feature in schema.features].index(severity)
        latest = episodes.latest(episodes.obs[:, [place]])
        bands = doses.bands(latest[:, 0], schema.features[place])
    else:
        bands = doses.outlook(evidence.logged_value[: episodes.n_rows])
    bands = bands._replace(band=bands.band[episodes.acted])
    taken = one_hot(episodes.action[episodes.acted], schema.n_actions).float()
    return render(
        "report.html",
        results,
        bands=bands.name,
        doses=doses.heat_maps(schema, bands, taken, policy),
        weights=figures.weights(evidence.trajectories().final_log_weight, "episode"),
        visited=visited(schema, steps),
        values=figures.values(results),
        calibration=(bins := results["behaviour"].get("calibration")) and figures.calibration(bins),
        diagnostics={
            section: {name: figures.inline(figure) for name, figure in drawn.items()}
            for section, drawn in model_figures.draw(diagnostics).items()
        },
        choices=_choices(schema, counts / counts.sum(), policy.mean(0)),
        swaps=_swaps(schema, practice, policy),
    )


def _choices(schema: Schema, logged: Tensor, policy: Tensor) -> dict[str, str]:
    shares = zip(schema.actions, schema.by_column(logged), schema.by_column(policy), strict=True)
    return {c.name: figures.choices(c.name, c.labels, before, after) for c, before, after in shares}


def _swaps(schema: Schema, practice: Tensor, policy: Tensor) -> list[tuple[str, str, float]]:
    """The largest flows of probability from an action of practice to one of the policy."""
    dropped, added = (practice - policy).clamp(min=0), (policy - practice).clamp(min=0)
    flow = dropped.T @ (added / added.sum(-1, keepdim=True).clamp(min=1e-12)) / len(policy)

    shares, pairs = flow.flatten().topk(min(5, flow.numel()))
    return [
        (schema.describe(pair // len(flow)), schema.describe(pair % len(flow)), share)
        for share, pair in zip(shares.tolist(), pairs.tolist(), strict=True)
        if share >= 0.001
    ]
