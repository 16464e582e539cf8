"""Long episodes as short pieces, so that a batch of a given size can mix many of them."""

from dataclasses import replace

import torch
from torch import Tensor

from worldmodel.logs.batches import in_order
from worldmodel.logs.episodes import Episodes, Opening

WINDOW = 64
"""The steps that training runs a memory over."""
LONGEST_WHOLE = 256


def in_pieces(episodes: Episodes, among: Tensor, gaps: Tensor) -> tuple[Episodes, Tensor]:
    """The same rows, with each long episode cut at a random phase, and the pieces of those `among`.

    A piece opens with what its episode had measured so far in the columns with `gaps` [G].
    """
    is_long = episodes.lengths > LONGEST_WHOLE
    if not is_long.any():
        return episodes, among
    own, step = episodes.episode, episodes.step
    phase = torch.where(is_long, torch.randint(WINDOW, is_long.shape), -1)
    starts = (step == 0) | (step % WINDOW == phase[own])
    first = starts.nonzero()[:, 0]
    offsets, own = torch.cat([first, episodes.offsets[-1:]]), own[first]
    is_last = episodes.is_last[offsets[1:] - 1]
    following = episodes.seen_at(first).roll(-1, 0)
    pieces = replace(
        episodes,
        offsets=offsets,
        earlier_action=episodes.previous_action[first],
        final_obs=torch.where(is_last[:, None], episodes.final_obs[own], following),
        has_final=episodes.has_final[own] | ~is_last,
        terminated=episodes.terminated[own] & is_last,
        group=episodes.group[own],
        opening=Opening(step[first], *_measured_so_far(episodes, starts, gaps)),
    )
    return pieces, torch.isin(own, among).nonzero()[:, 0]


def _measured_so_far(episodes: Episodes, starts: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
    """At the rows that are `starts` [N]: the latest values [P, F], and their ages [P, G]."""
    values, ages = [], []
    for chunk in in_order(episodes.numbered()):
        kept = starts[chunk.source]
        values.append(chunk.latest(chunk.obs)[kept])
        ages.append(chunk.ages(~chunk.obs[:, gaps].isnan())[kept])
    return torch.cat(values), torch.cat(ages)
