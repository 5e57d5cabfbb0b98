"""Look inside and steer GGUF language models through llama.cpp.

Each public name is imported on first use, so that a command loads only the modules that it runs.
"""

from steer.version import __version__ as __version__
lazy from steer.analysis.across import across
lazy from steer.analysis.attention import attention
lazy from steer.analysis.axes import axes
lazy from steer.analysis.contrast import contrast
lazy from steer.analysis.lens import lens, logit_lens
lazy from steer.analysis.metric import LogitDifference
lazy from steer.analysis.offsets import offsets
lazy from steer.analysis.paired_patching import patch_pairs, read_patch_pairs
lazy from steer.analysis.patch import patch
lazy from steer.analysis.probe import probe
lazy from steer.analysis.quants import quants
lazy from steer.analysis.rank import rank
lazy from steer.analysis.show_lora import show_lora
lazy from steer.analysis.show_vector import show_vector
lazy from steer.analysis.tokens import tokens
lazy from steer.architectures.sites import HookPoint, Site
lazy from steer.corrections.correction import Correction
lazy from steer.corrections.matching import CorrectionMatch
lazy from steer.corrections.store import Corrections
lazy from steer.embeddings import Embeddings
lazy from steer.errors import ClosedError, InputError, LimitError, ModelError, SteerError, UnsupportedError
lazy from steer.evaluation.choice import evaluate_choices
lazy from steer.evaluation.perplexity import evaluate_perplexity
lazy from steer.evaluation.questions import Question, read_questions
lazy from steer.examples import Dialogue, UnpairedSets
lazy from steer.export.exporting import export_steering
lazy from steer.generation import Generation, Stream, generate, generate_many, stream
lazy from steer.inputs import read_axes, read_labelled, read_pairs, read_prompt_files, read_texts
lazy from steer.inputs.prompts import read_prompts
lazy from steer.interventions import Add, Clamp, Intervention, Operation, ProjectOut, Replace
lazy from steer.loading import load
lazy from steer.lora.adapter import LoraAdapter
lazy from steer.model import Model
lazy from steer.prompts import ALL, Chat
lazy from steer.recall.cases import Case, example_cases, read_cases
lazy from steer.recall.comparison import compare
lazy from steer.recall.correction_lists import import_corrections, show_corrections
lazy from steer.recall.solving import Solution, solve
lazy from steer.recall.sweeping import sweep
lazy from steer.report.result import Result
lazy from steer.sampling import Sampling
lazy from steer.scoring import ContinuationScore, ScoreRequest, score_continuations
lazy from steer.server.app import create_app
lazy from steer.server.serving import serve
lazy from steer.states import States, mean
lazy from steer.steering.condition import Condition
lazy from steer.steering.steering import Steering
lazy from steer.steering.vector import ControlVector
lazy from steer.store.inventory import cached_models, list_models, remove_model
lazy from steer.store.resolve import get_model
lazy from steer.training.example_files import read_examples
lazy from steer.training.instruction.training import train_instruction_vector, train_lora
lazy from steer.training.pairs import train_vector
lazy from steer.training.persona import persona_pairs, train_persona_vector
lazy from steer.training.projector import Projector, svd_vector
lazy from steer.training.token_contrast import contrast_vector

__all__ = [
    "ALL",
    "Add",
    "Case",
    "Chat",
    "Clamp",
    "ClosedError",
    "Condition",
    "ContinuationScore",
    "ControlVector",
    "Correction",
    "CorrectionMatch",
    "Corrections",
    "Dialogue",
    "Embeddings",
    "Generation",
    "HookPoint",
    "InputError",
    "Intervention",
    "LimitError",
    "LogitDifference",
    "LoraAdapter",
    "Model",
    "ModelError",
    "Operation",
    "ProjectOut",
    "Projector",
    "Question",
    "Replace",
    "Result",
    "Sampling",
    "ScoreRequest",
    "Site",
    "Solution",
    "States",
    "SteerError",
    "Steering",
    "Stream",
    "UnpairedSets",
    "UnsupportedError",
    "across",
    "attention",
    "axes",
    "cached_models",
    "compare",
    "contrast",
    "contrast_vector",
    "create_app",
    "evaluate_choices",
    "evaluate_perplexity",
    "example_cases",
    "export_steering",
    "generate",
    "generate_many",
    "get_model",
    "import_corrections",
    "lens",
    "list_models",
    "load",
    "logit_lens",
    "mean",
    "offsets",
    "patch",
    "patch_pairs",
    "persona_pairs",
    "probe",
    "quants",
    "rank",
    "read_axes",
    "read_cases",
    "read_examples",
    "read_labelled",
    "read_pairs",
    "read_patch_pairs",
    "read_prompt_files",
    "read_prompts",
    "read_questions",
    "read_texts",
    "remove_model",
    "score_continuations",
    "serve",
    "show_corrections",
    "show_lora",
    "show_vector",
    "solve",
    "stream",
    "svd_vector",
    "sweep",
    "tokens",
    "train_instruction_vector",
    "train_lora",
    "train_persona_vector",
    "train_vector",
]
