from kvcompress.cli.options import with_model_options
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.display import show
from kvcompress.eval import report
from kvcompress.eval.sample import SAMPLE


@with_model_options(default_model="HuggingFaceTB/SmolLM2-135M-Instruct")
def demo(options: ModelOptions) -> None:
    """Run the whole job on a small model: extract a cache, compress it, and answer questions from it."""
    from kvcompress.connectors.transformers.calibration.run import ensure_profile
    from kvcompress.connectors.transformers.loading import load_model
    from kvcompress.eval.runner import evaluate

    model, tokenizer, cache_dtype = load_model(options)
    profile = ensure_profile(model, tokenizer, quick=True)
    codecs = ["lossless", "transform", "transform:small"]
    result = evaluate(model, tokenizer, [SAMPLE], codecs, profile=profile, cache_dtype=cache_dtype, max_new_tokens=20)
    show(report.answers_table(result), "", report.summary_table(result), "", report.conditions(result))
    if profile.info.calibration.quick:
        show(f"That is a quick profile. For a better one, run: kvcompress calibrate --model {options.model}")
