"""Converts SmolLM2 from safetensors to GGUF. llama.cpp's own converter needs PyTorch, and conda-forge omits it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from earmark.errors import EarmarkError

Tensor = np.ndarray[Any, np.dtype[np.float32]]


def convert(source: Path, target: Path) -> None:
    """Write the model in the `source` folder to `target` as one GGUF file, quantized to 8 bits."""
    config = json.loads((source / "config.json").read_bytes())
    heads, key_value_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)  # On a CPU without AVX2, twice as fast as Q4_0.
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_value_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, source, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(source / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _interleaved(tensor, heads if "q_proj" in name else key_value_heads)
        quantization = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = names.get_name(name, try_suffixes=[".weight"]) or name
        writer.add_tensor(gguf_name, gguf.quantize(tensor, quantization), raw_dtype=quantization)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleaved(weights: Tensor, heads: int) -> Tensor:
    """Reorder the rows of each attention head for llama.cpp.

    The rotary embedding pairs a head's two halves in the source format, and neighbouring rows in GGUF.
    """
    first, second = np.split(weights.reshape(heads, -1, weights.shape[1]), 2, axis=1)
    return np.stack((first, second), axis=2).reshape(weights.shape)


def _tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the values of each tensor in a safetensors file. NumPy has no BF16, so it is widened."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        start = file.tell()
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise EarmarkError(f"{path}: tensor {name} is {entry['dtype']}, and only BF16 can be converted")
            begin, end = entry["data_offsets"]
            file.seek(start + begin)
            top_halves = np.frombuffer(file.read(end - begin), "<u2").astype(np.uint32)
            yield name, (top_halves << 16).view(np.float32).reshape(entry["shape"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((source / "tokenizer_config.json").read_bytes())["chat_template"])
