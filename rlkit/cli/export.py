"""`rlkit export DIR [flags]`."""

from pathlib import Path
from typing import Literal

import tyro

from rlkit.cli.flags import given
from rlkit.recipes import load_policy
from rlkit.training import export_policy
from rlkit.training.runs.scores import acting_note


def run(arguments: list[str]) -> None:
    """Parse the flags and export."""
    tyro.cli(_export, args=arguments, prog="rlkit export")


def _export(
    folder: Path,
    /,
    out: Path | None = None,
    format: Literal["pt2", "onnx"] | None = None,
    act_by: Literal[None, "mode", "sampling"] = None,
    overwrite: bool = False,
    recipe: str | None = None,
) -> None:
    """Write the policy of a run, with its transforms, to one file. The last line is its path.

    Args:
        folder: A folder that `rlkit train` filled.
        out: The file, ending in .pt2 or .onnx. By default, policy.pt2 in the folder.
        format: pt2 for torch.export, or onnx. By default, as the file ends.
        act_by: Take the most likely actions, or sample. By default, as the run chose.
        overwrite: Replace the file if it exists.
        recipe: The file or module of your own recipe, if it is not where the run has it.
    """
    out = folder / f"policy.{format or 'pt2'}" if out is None else out
    if format and out.suffix != f".{format}":
        raise ValueError(f"--format {format} needs an --out that ends in .{format}, not {out}.")
    if out.is_file() and not overwrite:
        raise FileExistsError(f"{out} exists. Pass another --out, or --overwrite.")
    policy, _ = load_policy(folder, recipe=recipe, **given(act_by=act_by))
    description = export_policy(policy, out, overwrite=overwrite)
    print(acting_note(description["act_by"]))
    for side in ("inputs", "outputs"):
        for port in description[side]:
            shape = ", ".join(map(str, ["batch", *port["shape"]]))
            names = [
                f"{n}: {', '.join(map(str, port[n]))}" for n in ("columns", "labels") if n in port
            ]
            print(f"{side[:-1]:<7}{port['name']}: {port['dtype']}[{shape}]", *names, sep="  ")
    print(out)
