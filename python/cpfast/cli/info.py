"""`cpfast info`."""

import json
from typing import Any

import click


@click.command()
@click.option("--check", is_flag=True, help="Compare every kernel with plain PyTorch, here.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def info(check: bool, as_json: bool) -> None:
    """Show what was built and what will run."""
    import torch

    from cpfast.kernels.info import info as installation
    from cpfast.kernels.selfcheck import check_kernels

    facts = installation()
    if not as_json:
        click.echo("\n".join(_describe(facts)))
    mismatches = 0
    if check:
        gpus = [f"cuda:{i}" for i, gpu in enumerate(facts["cuda_devices"]) if not gpu["obstacle"]]
        facts["check"] = []
        for device in ["cpu", *gpus]:
            for operation, algorithm, mismatch in check_kernels(torch.device(device)):
                row = {"device": device, "operation": operation, "algorithm": algorithm}
                facts["check"].append(row | {"mismatch": mismatch})
                mismatches += mismatch is not None
                if not as_json:
                    click.echo(f"{device:8}{operation:16}{algorithm:13}{mismatch or 'agrees'}")
    if as_json:
        click.echo(json.dumps(facts))
    if mismatches:
        raise click.ClickException(
            f"{mismatches} kernels differ from plain PyTorch, so do not trust bands made with "
            "this build on this machine. On a CPU, CPFAST_ISA chooses other kernels."
        )


def _describe(facts: dict[str, Any]) -> list[str]:
    cuda = "not built"
    if facts["cuda_built"]:
        cuda = (
            f"built with CUDA {facts['cuda_runtime']} for "
            f"{', '.join(facts['cuda_architectures'])}; driver: {facts['cuda_driver'] or 'none'}"
        )
    gpus = [
        f"cuda:{index}: {gpu['name']} ({gpu['capability']}) runs "
        + (f"plain PyTorch, as {gpu['obstacle']}" if gpu["obstacle"] else "the CUDA kernels")
        for index, gpu in enumerate(facts["cuda_devices"])
    ]
    return [
        f"cpfast {facts['version']} on torch {facts['torch']}",
        f"CPU kernels: {facts['cpu_isa']} (of {', '.join(facts['cpu_isas'])}), "
        f"threads: {facts['threads']}",
        f"CUDA kernels: {cuda}",
        *(gpus or ["GPUs: torch sees none"]),
    ]
