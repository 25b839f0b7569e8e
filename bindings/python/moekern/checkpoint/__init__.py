"""Builds a Layer from a checkpoint's files. It needs torch, safetensors and gguf."""

from ._load import load_layer

__all__ = ["load_layer"]
