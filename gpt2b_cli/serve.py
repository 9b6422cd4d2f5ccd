import runpy
import socket
from typing import Annotated

from typer import Option

from gpt2b_cli.options import Device, Model, Precision


def serve(
    model: Model,
    host: Annotated[str, Option(help="The address to listen on. Whoever reaches it can use the model.")] = "localhost",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    dtype: Precision = None,
    device: Device = None,
) -> None:
    """Answer OpenAI's chat and completion API, through `transformers serve`."""
    from transformers.utils import is_serve_available

    from modeling_gpt2b.pretrained import choose_device, load_config, load_tokenizer, model_name
    from modeling_gpt2b.stored_files import check_model_files

    if not is_serve_available():
        raise ImportError('Serving needs more packages. In the clone, run: pip install ".[serve]"')
    # The server would find these faults late, and report them with a traceback.
    load_config(name := model_name(model))
    check_model_files(name)
    load_tokenizer(name)
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host.") from error
    options = {"force_model": name, "host": host, "port": port, "device": str(choose_device(device))}
    options["dtype"] = str(dtype or "auto")
    # As the main module, which is the one that the server's worker process imports as it starts.
    runpy.run_module("gpt2b_cli.server", {"options": options}, "__main__", alter_sys=True)
