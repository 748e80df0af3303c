"""Model weights from Hugging Face, as a GGUF file in the user's cache."""

import os
import re
import shutil
import sys
from pathlib import Path

from earmark.errors import EarmarkError
from earmark.local.home import cache_folder
from earmark.local.packages import exclusively

DEMO_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

_REVISIONS = {DEMO_REPOSITORY: "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
_CONVERTIBLE = re.compile(r"HuggingFaceTB/SmolLM2-(135M|360M|1\.7B)-Instruct")
_SOURCES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def gguf_file(repository: str, file: str | None = None) -> Path:
    """Return the path of a model's GGUF file, downloading it first if necessary.

    If no file is named, the repository's safetensors are downloaded and converted.
    """
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository) or (file and ".." in file):
        raise EarmarkError(
            f"{repository!r} is not a repository such as {DEMO_REPOSITORY}; name its file in LLAMA_ARG_HF_FILE"
        )
    if file is None and not _CONVERTIBLE.fullmatch(repository):
        raise EarmarkError(f"only SmolLM2 can be converted; name a GGUF file of {repository} in LLAMA_ARG_HF_FILE")
    folder = cache_folder() / "models" / repository
    target = folder / (file or "model-q8_0.gguf").lstrip("/")
    with exclusively(repository.replace("/", "--")):
        if target.exists():
            return target
        print(f"Downloading {repository} from Hugging Face (once)", file=sys.stderr, flush=True)
        if file:
            return _download(repository, file, folder)
        from earmark.local.smollm_gguf import convert

        for source_file in _SOURCES:
            _download(repository, source_file, folder / "source")
        convert(folder / "source", target.with_suffix(".partial"))
        target.with_suffix(".partial").replace(target)
        shutil.rmtree(folder / "source")
    return target


def _download(repository: str, file: str, folder: Path) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=_REVISIONS.get(repository), local_dir=folder))
    except Exception as error:  # Its own, its HTTP client's or the file system's.
        first_line = str(error).partition("\n")[0]
        raise EarmarkError(f"cannot download {file} of {repository}: {first_line}") from None
