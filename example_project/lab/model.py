"""A tree that tells the sides apart."""

from dataclasses import dataclass

from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier

from lab.data import SEED, points


@dataclass(frozen=True)
class Config:
    depth: int


def accuracy(config):
    tree = DecisionTreeClassifier(max_depth=config.depth, random_state=SEED)
    return cross_val_score(tree, *points()).mean()
