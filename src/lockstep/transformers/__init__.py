"""A thin layer over `LLM` with Transformers' names, so that an existing script only changes its import."""

from lockstep.transformers.generation import GenerationConfig
from lockstep.transformers.model import AutoModelForCausalLM, WeightOnlyQuantConfig
from lockstep.transformers.tokenizer import AutoTokenizer

__all__ = ["AutoModelForCausalLM", "AutoTokenizer", "GenerationConfig", "WeightOnlyQuantConfig"]
