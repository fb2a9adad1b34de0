"""First-order solvers. Each yields its iterates for ever; `Game.solve` says when to stop."""

import itertools
from collections.abc import Callable
from functools import partial

from fedrobust.minmax.ascent import regularized_ascent
from fedrobust.minmax.game import Game, Iterates
from fedrobust.minmax.projections import Point

# A number, or a function of the step, counted from 0.
StepSize = float | Callable[[int], float]


def gda(game: Game, x: Point, y: Point, step_size: StepSize) -> Iterates:
    """Simultaneous gradient descent-ascent. It spirals outwards even on `x * y`."""
    for step in itertools.count():
        x, y = _moved(game, (x, y), (x, y), _at(step_size, step))
        yield x, y


def extragradient(
    game: Game, x: Point, y: Point, step_size: StepSize, update_size: StepSize | None = None
) -> Iterates:
    """Look ahead by `step_size`, then move from the start along the gradient found there.

    With noisy gradients it stalls. A smaller `update_size` that shrinks to zero, such as
    `lambda t: 4 / (t + 10)`, is the double-stepsize method, which converges.

    Hsieh, Iutzeler, Malick and Mertikopoulos, "Explore Aggressively, Update Conservatively".

    >>> import torch
    >>> game, one = Game(lambda x, y: x * y), torch.tensor(1.0)
    >>> game.solve(extragradient(game, one, one, 0.5), tolerance=1e-6, most_steps=500).converged
    True
    """
    update_size = step_size if update_size is None else update_size
    for step in itertools.count():
        ahead = _moved(game, (x, y), (x, y), _at(step_size, step))
        x, y = _moved(game, (x, y), ahead, _at(update_size, step))
        yield x, y


def multistep_gda(
    game: Game,
    x: Point,
    y: Point,
    step_size: StepSize,
    *,
    ascent_size: float,
    ascent_steps: int,
    regularization: float = 0.0,
    accelerated: bool = False,
) -> Iterates:
    """Ascend `f - regularization / 2 * |y|^2` from the last y, then take one descent step on x.

    The regulariser leaves a Nash gap of about `regularization * |y|`, so scale it to the tolerance.

    Nouiehed, Sanjabi, Huang, Lee and Razaviyayn, "Solving a Class of Non-Convex Min-Max Games
    Using Iterative First Order Methods".
    """

    def uphill(x: Point, y: Point) -> Point:
        return game.gradients(x, y, "y")[0]

    x, y = x.detach(), y.detach()
    for step in itertools.count():
        y = regularized_ascent(
            partial(uphill, x),
            y,
            project=game.project_y,
            regularization=regularization,
            step_size=ascent_size,
            steps=ascent_steps,
            accelerated=accelerated,
        )
        x = game.project_x(x - _at(step_size, step) * game.gradients(x, y, "x")[0])
        yield x, y


def _moved(
    game: Game, start: tuple[Point, Point], at: tuple[Point, Point], size: float
) -> tuple[Point, Point]:
    (x, y), (for_x, for_y) = start, game.gradients(*at)
    return game.project_x(x.detach() - size * for_x), game.project_y(y.detach() + size * for_y)


def _at(size: StepSize, step: int) -> float:
    return size(step) if callable(size) else size
