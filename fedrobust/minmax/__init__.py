"""Building blocks of min-max optimisation. They know nothing of federation."""

from fedrobust.minmax.ascent import regularized_ascent
from fedrobust.minmax.projections import project_simplex

__all__ = ["project_simplex", "regularized_ascent"]
