import runpy
import sys

from typer import Context

from gpt2b_cli.options import Model

PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def serve(context: Context, model: Model) -> None:
    """Answer OpenAI's API at localhost:8000. Takes any flag of `transformers serve` after MODEL, such as --port."""
    from transformers.utils import is_serve_available

    from modeling_gpt2b.pretrained import model_name

    if not is_serve_available():
        raise ImportError('Serving needs more packages. Install the "serve" extra.')
    sys.argv[1:] = ["serve", model_name(model), *context.args]
    # As the main module, which is the one that the server's worker processes import as they start.
    runpy.run_module("gpt2b_cli.server", run_name="__main__", alter_sys=True)
