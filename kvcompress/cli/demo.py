from kvcompress.cli.options import with_model_options
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import show
from kvcompress.eval.sample import SAMPLE


@with_model_options(default_model="HuggingFaceTB/SmolLM2-135M-Instruct")
def demo(options: ModelOptions) -> None:
    """Run the whole job on a small model: extract a cache, compress it, and answer questions from it."""
    from kvcompress.connectors.transformers.calibration.run import ensure_profile
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.eval.report import terminal
    from kvcompress.eval.runner import evaluate
    from kvcompress.eval.tasks import QuestionAnswering

    model, tokenizer, cache_dtype = load_model(options)
    profile = ensure_profile(model, tokenizer, quick=True)
    codecs = ["lossless", "transform", "transform:small"]
    task = QuestionAnswering(tokenizer, [SAMPLE], max_new_tokens=20)
    result = evaluate(model, tokenizer, task, codecs, profile=profile, cache_dtype=cache_dtype)
    show(terminal.answers_table(result), "", *terminal.summary(result))
    if profile.info.calibration.quick:
        show(f"That is a quick profile. For a better one, run: kvcompress calibrate --model {options.model}")
