"""What is asked of a model on top of a restored cache."""

from kvcompress.eval.tasks.base import Case, Task
from kvcompress.eval.tasks.needle import Needle
from kvcompress.eval.tasks.perplexity import Perplexity
from kvcompress.eval.tasks.qa import Prompt, QuestionAnswering

__all__ = ["Case", "Needle", "Perplexity", "Prompt", "QuestionAnswering", "Task"]
