"""`spinkv demo`."""

from pathlib import Path
from typing import Annotated

import typer

from spinkv.cli.common import MODEL, Device, Model, out, print_table, progress
from spinkv.kv.scheme import parse


def demo(
    model: Model = MODEL,
    scheme: Annotated[str, typer.Option(help="Bits for keys and values, such as k4v4 or k3v2.")] = "k3v3",
    prompt_file: Annotated[Path | None, typer.Option(help="Your own text, ending in your question.")] = None,
    device: Device = None,
) -> None:
    """Answer a question about a long text, with and without compression."""
    parse(scheme)
    with progress() as stage:
        stage("Starting")
        from spinkv.measure.demo import run

        report = run(model, scheme, prompt_file, device, stage)

    out.print(f"\nAfter {report['prompt_tokens']:,} tokens: {report['question'] or prompt_file}\n", style="bold")
    for name, result in report["runs"].items():
        out.print(f"{name}: {''.join(c for c in result['answer'] if c.isprintable() or c.isspace())}")
    out.print()
    print_table(
        f"The cache, with the model in {report['dtype']}",
        ["", "Bytes", "Against 16 bits", "Tokens/s"],
        [
            [
                name,
                f"{r['bytes']:,}",
                _against(report["sixteen_bit_bytes"] / r["bytes"]),
                f"{r['tokens_per_second']:.1f}",
            ]
            for name, r in report["runs"].items()
        ],
    )


def _against(ratio: float) -> str:
    return "the same" if ratio == 1 else f"{ratio:.1f}x smaller" if ratio > 1 else f"{1 / ratio:.1f}x larger"
