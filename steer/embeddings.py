"""Hidden states and pooled embeddings of some texts, and their file."""

from dataclasses import dataclass

import numpy as np

from steer import files
from steer.arrays import Array
from steer.files import PathLike
from steer.validation import validate_arguments

FORMAT = 1


@dataclass(frozen=True, eq=False)
class Embeddings:
    """What `Model.embed` returns.

    Attributes:
        hidden: (text, layer, width) states at the read position.
        embedding: (text, width): the mean over positions of the final norm's output.
        layers: (layer) block indices.
        positions: (text) read positions.
    """

    hidden: Array
    embedding: Array
    layers: Array
    positions: Array

    @validate_arguments
    def save(self, path: PathLike) -> None:
        """Write the four arrays and `version` to the `.npz` file `path`. Raises `InputError` if it cannot."""
        with files.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, version=FORMAT, **vars(self))
