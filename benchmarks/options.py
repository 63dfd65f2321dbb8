"""The command-line options and cache folders that all benchmark commands share."""

import argparse
import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

import torch

from benchmarks.cases import SELECTIONS, Size, expand_names

BUILD = Path("build/benchmarks")
AXES = ("batch", "heads", "time", "dim")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def make_parser(command: str, description: str | None, output: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m {command}", description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"workloads, or groups: {', '.join(SELECTIONS)}")
    for axis in AXES:
        parser.add_argument(f"--{axis}", type=positive, default=getattr(Size, axis), help="input size")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default=Size.dtype, help="of the inputs")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=device, help="of the inputs")
    parser.add_argument("--backward", action="store_true", help="add the gradients of all inputs to each call")
    parser.add_argument("--cache-dir", type=Path, default=BUILD / "cache", help="holds every compile cache")
    parser.set_defaults(mode=Size.mode)  # for the commands that have no such option
    if output:
        parser.add_argument("--output", type=Path, default=BUILD / output, help="the JSON file to write")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None, everything: Iterable[str]) -> argparse.Namespace:
    """Also expands `names`, adds `size`, and points this process and its children at the cache folders."""
    options = parser.parse_intermixed_args(argv)
    try:
        options.names = expand_names(options.names or everything)
    except ValueError as error:
        parser.error(str(error))
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    options.size = Size(**{field.name: getattr(options, field.name) for field in fields(Size)})
    options.cache_dir = options.cache_dir.resolve()
    os.environ.update(
        compile_caches(options.cache_dir),
        KBAND_CACHE_DIR=str(kband_cache(options)),
        TRITON_CACHE_AUTOTUNING="1",  # keeps the winners of FLA's autotuning on disk
    )
    return options


def kband_cache(options: argparse.Namespace) -> Path:
    return options.cache_dir / "kband-cache"


def compile_caches(folder: Path) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
