"""What it takes for a resumed run to be the run that was stopped."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode

from efpn_d2.core.errors import UserError
from efpn_d2.core.locked_keys import changes_to_run
from efpn_d2.core.settings import flatten
from efpn_d2.data.identity import DIGEST_VERSION, change_in_scenes
from efpn_d2.engine.checkpointer import TRAINER_STATE
from efpn_d2.images.finding import full_path
from efpn_d2.weights.reading import Weights, read_weights
from efpn_d2.weights.run_folder import RunFolder


def read_latest_checkpoint(folder: RunFolder) -> Weights | None:
    path = folder.latest_checkpoint()
    checkpoint = read_weights(path) if path else None
    if checkpoint and TRAINER_STATE not in checkpoint.extras:
        raise UserError(f"{path} is from another trainer. Pass it as MODEL.WEIGHTS, with another OUTPUT_DIR.")
    return checkpoint


def refuse_another_experiment(checkpoint: Weights, cfg: CfgNode, scene_digests: list[str]) -> None:
    """Refuse, with everything that differs, unless `cfg` and its data continue the checkpoint's run."""
    run, state = checkpoint.config, checkpoint.extras[TRAINER_STATE]
    assert run is not None
    steps_taken = state["iteration"] + 1
    changes = changes_to_run(flatten(run), flatten(cfg), steps_taken)
    if change := _change_in_data(state, scene_digests, run.DATASETS.TRAIN, cfg.DATASETS.TRAIN):
        changes.insert(0, change)
    if changes:
        raise UserError(
            f"The run in {cfg.OUTPUT_DIR} cannot be resumed with other settings: {'; '.join(changes)}. Resume with its "
            f"config.yaml and number of ranks, or start a new OUTPUT_DIR from MODEL.WEIGHTS {checkpoint.source}."
        )
    if steps_taken > cfg.SOLVER.MAX_ITER:
        raise UserError(f"The run has already taken {steps_taken} steps, more than SOLVER.MAX_ITER.")


def _change_in_data(state: dict[str, Any], digests: list[str], before: Sequence[str], now: Sequence[str]) -> str | None:
    """Release 0.2 stored no digests, and 0.3 read some outlines as other shapes. Their runs go by the path."""
    same_path = list(map(full_path, before)) == list(map(full_path, now))
    if same_path and state.get("scenes_version") != DIGEST_VERSION:
        return None
    if "scenes" not in state:
        return f"DATASETS.TRAIN was {list(before)} and is now {list(now)}"
    change = change_in_scenes(state["scenes"], digests)
    return change and f"DATASETS.TRAIN is other data: {change}"


def restore_at_step(
    optimizer: torch.optim.Optimizer, scheduler: Any, step: int, load_state: Callable[[], None]
) -> None:
    """Load the optimizer's state, and take a new scheduler through `step` steps.

    The rates then follow from today's config, so that a run can be given a longer schedule, with any scheduler.
    """
    rates: list[dict[str, Any]] = [
        {key: group[key] for key in ("lr", "initial_lr") if key in group} for group in optimizer.param_groups
    ]
    try:
        load_state()
    except (ValueError, KeyError):
        raise UserError(
            "The optimizer differs from that of the run. Resume with the trainer that started it."
        ) from None
    for group, own_rates in zip(optimizer.param_groups, rates):
        group.update(own_rates)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the optimizer has not stepped yet
        for _ in range(step - scheduler.last_epoch):
            scheduler.step()
