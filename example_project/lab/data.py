"""Points on two sides of a circle."""

import numpy as np

SEED = 7


def points(count=600):
    places = np.random.default_rng(SEED).uniform(-1, 1, (count, 2))
    return places, np.hypot(*places.T) < 0.8
