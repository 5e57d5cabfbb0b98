"""The hyperparameters of a loaded model, and the limits that follow from them."""

from dataclasses import dataclass
from enum import Enum, auto

_MAX_LOGIT_BYTES = 64 * 2**20  # llama.cpp holds a row of logits for every output of a batch
_MIN_OUTPUTS = 64
_MAX_SEQUENCE_IDS = 256  # LLAMA_MAX_SEQ
_MAX_RECURRENT_SEQUENCES = 32  # each has its own state in every recurrent block


class MemoryType(Enum):
    """What llama.cpp keeps of a sequence. Unlike cells, recurrent state cannot be truncated."""

    ATTENTION = auto()
    HYBRID = auto()
    RECURRENT = auto()


@dataclass(frozen=True)
class ModelConfig:
    n_layers: int
    width: int
    n_heads: int
    n_kv_heads: int
    n_vocab: int
    trained_context_length: int
    sliding_window: int  # 0 if every block attends to all positions
    memory_type: MemoryType
    is_quantized: bool
    threads: int
    backend: str  # `Placement.name`
    is_offloaded: bool
    # Stopping ends only one split of the graph. With a second backend, the next would run on garbage.
    can_stop_early: bool

    @property
    def max_outputs(self) -> int:
        """The most rows of a batch that can have logits: a power of two, and at least the sequence ids."""
        count = max(_MIN_OUTPUTS, min(_MAX_SEQUENCE_IDS, _MAX_LOGIT_BYTES // (4 * self.n_vocab)))
        return 1 << (count.bit_length() - 1)

    @property
    def max_sequences(self) -> int:
        """The most sequences in one context, not counting the spare id that a prefix is copied to."""
        return (
            self.max_outputs if self.memory_type is MemoryType.ATTENTION else _MAX_RECURRENT_SEQUENCES
        ) - 1
