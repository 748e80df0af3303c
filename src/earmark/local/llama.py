"""A llama.cpp container on the local fleet: gets the server and the weights, and then becomes that server."""

import asyncio
import os
import sys
from pathlib import Path

from earmark.errors import EarmarkError
from earmark.local import packages
from earmark.local.weights import gguf_file
from earmark.processes import LOOPBACK

# One thread, because several on a busy machine are slower. The default prompt cache is 8 GiB.
_DEFAULTS = {"LLAMA_ARG_THREADS": "1", "LLAMA_ARG_CACHE_RAM": "0"}


def server() -> Path:
    """Return the path of llama-server, downloading it first if necessary."""
    binaries = os.environ.get("EARMARK_BINARIES")
    folder = asyncio.run(packages.programs(packages.LLAMA_CPP, Path(binaries) if binaries else None))
    return folder / "llama-server"


def main(port: str, *args: str) -> None:
    """Replace this process with llama-server, listening on the loopback port."""
    env = _DEFAULTS | {
        key: value for key, value in os.environ.items() if key not in ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT")
    }
    if repository := env.pop("LLAMA_ARG_HF_REPO", None):
        env["LLAMA_ARG_MODEL"] = str(gguf_file(repository, env.pop("LLAMA_ARG_HF_FILE", None)))
    program = str(server())
    os.execve(program, [program, *args, "--host", LOOPBACK, "--port", port], env)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except EarmarkError as error:
        sys.exit(str(error))
