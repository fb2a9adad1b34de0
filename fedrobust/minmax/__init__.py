"""Min-max optimisation, which knows nothing of federation. Importing it does not load PyTorch."""

from fedrobust.minmax.ascent import regularized_ascent
from fedrobust.minmax.game import Game, Solution
from fedrobust.minmax.projections import project_ball, project_box, project_simplex
from fedrobust.minmax.solvers import extragradient, gda, multistep_gda
from fedrobust.minmax.transport import RegularizedTransport

__all__ = [
    "Game",
    "RegularizedTransport",
    "Solution",
    "extragradient",
    "gda",
    "multistep_gda",
    "project_ball",
    "project_box",
    "project_simplex",
    "regularized_ascent",
]
