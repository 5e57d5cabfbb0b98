"""The inputs that both test_evaluation.py and reference/regenerate_evaluation.py score."""

import numpy as np
import tiny

SCALES = [-1.0, 0.0, 0.5]
WINDOW = 32
CORPUS = " ".join(np.random.RandomState(0).choice([*tiny.WORDS, "x,\n", "é"], 140))
QUESTIONS = [
    ("the hot dog was", "red", ["blue"]),
    ("the cold cat was", "fried dog", ["red cat", "the hot"]),
    ("Which?\n\nChoices:\n (A) hot\n (B) cold", "(B)", ["(A)"]),
    ("the cat and the", "cat", ["dog", "hot", "red"]),
]
