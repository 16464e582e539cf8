import weakref

import torch

from worldmodel.networks import in_chunks


def test_parts_give_the_values_and_the_gradient_of_the_whole():
    rows = torch.arange(10.0).view(5, 2).requires_grad_()
    squares = in_chunks(torch.square, rows, 2)
    squares.sum().backward()
    assert torch.equal(squares, rows.square())
    assert torch.equal(rows.grad, 2 * rows)


def test_the_results_of_parts_do_not_pile_up():
    """Each one that is kept can strand its part's working memory: 4 kB a row for `nearest`."""
    made = []

    def double(part):
        assert sum(result() is not None for result in made) <= 1
        made.append(weakref.ref(doubled := 2 * part))
        return doubled

    assert in_chunks(double, torch.arange(9), 2).tolist() == list(range(0, 18, 2))
