"""`spinkv bench`."""

from pathlib import Path
from typing import Annotated

import typer

from spinkv.cli.common import MODEL, Device, Json, Model, print_json, print_machine, print_table, progress
from spinkv.kv.scheme import parse, parse_paged
from spinkv.measure import serve as serving

app = typer.Typer(help="Measure speed, size and loss on this machine.", no_args_is_help=True)

SCHEMES = ["k4v4", "k3v3", "k3v2"]
ENGINES = ["bf16", "fp8", "turboquant", "k4v4", "k3v3"]
Schemes = Annotated[list[str] | None, typer.Option("--scheme", help="Repeatable.", show_default=", ".join(SCHEMES))]


@app.command()
def kernel(
    schemes: Schemes = None,
    cases: Annotated[
        list[str] | None,
        typer.Option("--case", help="Sequences x tokens; repeatable.", show_default="8x32k on a card, 1x8k on a CPU"),
    ] = None,
    heads: Annotated[int, typer.Option(min=1, max=256, help="Query heads.")] = 32,
    kv_heads: Annotated[int, typer.Option(min=1, max=256)] = 8,
    head_size: Annotated[int, typer.Option(min=2)] = 128,
    new_tokens: Annotated[int, typer.Option(min=1, max=16, help="Query tokens a sequence.")] = 1,
    real: Annotated[bool, typer.Option(help="Also check the kernels on a real model's tensors.")] = True,
    model: Model = MODEL,
    tensors: Annotated[Path | None, typer.Option(help="Take the real tensors from this file, with no model.")] = None,
    save_tensors: Annotated[Path | None, typer.Option(help="Save the real tensors, for --tensors.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time one layer's whole decode step against the fastest uncompressed attention."""
    paged = [parse_paged(name) for name in schemes or SCHEMES]
    with progress() as stage:
        from spinkv.measure import captured, kernel, setting

        where, found = setting.pick_device(device), None
        cases = cases or ["8x32k" if where.type == "cuda" else "1x8k"]
        for case in cases:
            kernel.parse_case(case)
        if tensors:
            found = captured.load(tensors)
        elif real or save_tensors:
            stage(f"Capturing tensors from {model}")
            found = captured.capture(model, where)
        if found and save_tensors:
            captured.save(found, save_tensors)
        report = kernel.run(paged, cases, kernel.Shape(heads, kv_heads, head_size, new_tokens), found, where, stage)
    if as_json:
        return print_json(report)

    print_machine(report["machine"])
    for case, result in report["cases"].items():
        peer = result["uncompressed"]
        print_table(
            f"One decode step: {case} tokens, {heads} query and {kv_heads} KV heads of {head_size}",
            ["", "Microseconds", "Faster", "Error"],
            [[peer["name"], f"{peer['microseconds']:,.1f}"]]
            + [
                [name, f"{r['microseconds']:,.1f}", f"{r['speedup']:.2f}x", f"{r['error']:.2%}"]
                for name, r in result["schemes"].items()
            ],
        )
    if found:
        rows = [[name, f"{error:.2%}"] for name, error in report["captured_error"].items()]
        print_table("On a real model's tensors, against the torch reference", ["", "Worst error"], rows)


@app.command()
def generate(
    model: Model = MODEL,
    schemes: Schemes = None,
    text: Annotated[Path | None, typer.Option(help="The text for the loss.", show_default="built-in")] = None,
    sequences: Annotated[int, typer.Option(min=1, help="Sequences for the loss.")] = 4,
    length: Annotated[int, typer.Option(min=1, help="Tokens in each of them.")] = 1024,
    contexts: Annotated[
        list[int] | None,
        typer.Option("--context", min=64, help="Tokens to time decoding at; repeatable.", show_default="256, 8192"),
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure SpinCache's loss, size and decoding speed against Transformers' own cache."""
    names = [parse(name).name for name in schemes or SCHEMES]
    with progress() as stage:
        from spinkv.measure.generate import run

        report = run(model, names, text, sequences, length, contexts or [256, 8192], device, stage)
    if as_json:
        return print_json(report)

    print_machine(report["machine"])
    results, plain = report["schemes"].items(), report["dynamic_cache"]["tokens_per_second"]
    print_table(
        "KL from the uncompressed model on {sequences} x {length:,} tokens of {text} text, {fed} at a time".format(
            **report["loss_on"]
        ),
        ["", "Nats"],
        [[name, f"{r['kl']:.4f}"] for name, r in results],
    )
    print_table(
        "Held at {tokens:,} tokens, {layers} layers of {kv_heads} KV heads of {head_size}".format(**report["size_on"]),
        ["", "Bytes", "Smaller than 16 bits"],
        [[name, f"{r['bytes']:,}", f"{r['smaller']:.2f}x"] for name, r in results if r["bytes"]],
    )
    print_table(
        f"Decoding {model} in {report['dtype']}, tokens per second",
        ["", *(f"At {context:,} tokens" for context in plain)],
        [["DynamicCache", *(f"{rate:.1f}" for rate in plain.values())]]
        + [
            [name, *(f"{r['tokens_per_second'][n]:.1f} ({r['speedup'][n]:.2f}x)" for n in plain)] for name, r in results
        ],
    )


@app.command()
def serve(
    model: Annotated[
        str | None, typer.Argument(help="Only its config is read.", show_default="Llama-3-8B's shape")
    ] = None,
    contexts: Annotated[list[int] | None, typer.Option("--context", min=1, help="Prompt tokens; repeatable.")] = None,
    batches: Annotated[
        list[int] | None, typer.Option("--batch", min=0, help="Requests at once, or 0 to fill the pool; repeatable.")
    ] = None,
    engines: Annotated[
        list[str] | None, typer.Option("--engine", help="Repeatable.", show_default=", ".join(ENGINES))
    ] = None,
    kv_gib: Annotated[float, typer.Option(min=0.001, help="Memory for KV, with spinkv's side buffers.")] = 50,
    sequences: Annotated[int, typer.Option(min=2, help="The most that run at once.")] = 256,
    eager: Annotated[bool, typer.Option("--eager", help="No compilation and no CUDA graphs.")] = False,
    merge: Annotated[
        list[Path] | None, typer.Option(help="An earlier run's JSON; repeatable. Nothing runs without --engine.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure the pool and the speed of vLLM with spinkv, beside bf16, fp8 and vLLM's own TurboQuant."""
    reports = [serving.load(path) for path in merge or []]
    cases = serving.CASES
    if contexts or batches:
        cases = [(batch, context) for context in contexts or [32768] for batch in batches or [1, 8]]
    if engines or not reports:
        setup = serving.Setup(model, int(kv_gib * 2**30), sequences, eager)
        with progress() as stage:
            reports.append(serving.run(setup, engines or ENGINES, cases, stage))
    report = serving.merge(reports)
    if as_json:
        return print_json(report)

    print_machine(report["machine"])
    results = report["engines"].values()
    rows = [
        [
            "Tokens in the pool",
            *(_cell(r["pool_tokens"], r.get("against_bf16", {}).get("pool_tokens")) for r in results),
        ]
    ]
    for kind in ("decode", "prefill"):
        for case in dict.fromkeys(case for r in results for case in r[kind]):
            cells = (_cell(r[kind].get(case), r.get("against_bf16", {}).get(kind, {}).get(case)) for r in results)
            rows.append([f"{kind.title()} {case}, tokens/s", *cells])
    print_table(
        f"{report['setup']['model'] or 'The shape of Llama-3-8B'}, random weights", ["", *report["engines"]], rows
    )


def _cell(value: float | None, ratio: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" + ("" if ratio in (None, 1) else f" ({ratio:.2f}x)")
