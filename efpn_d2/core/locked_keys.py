"""The one list of what may be changed on a trained model, and on a run that resumes.

Keys are locked unless they are named here, so a new key is safe until someone decides otherwise.
"""

from fnmatch import fnmatchcase

from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import AUTO, Settings, same

# Neither the weights nor any step of training depends on these.
_TESTING_ONLY = (
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "MODEL.*_TEST",
    "MODEL.AERIAL_HEADS.MIN_OBJECTNESS",
    "MODEL.AERIAL_HEADS.CROWD_OBJECTNESS",
    "INPUT.*_TEST",
    "DATASETS.*TEST",
    "EFPN.TEST.*",
)
# Training uses these, but a trained model works with other values.
_FILTERS = (
    "MODEL.RPN.NMS_THRESH",
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE",
    "MODEL.GUIDED_ANCHORING.LOCATION_THRESHOLD",
)
_SHAPES_THE_WEIGHTS = ("MODEL.*", "INPUT.FORMAT", "EFPN.CLASSES", "EFPN.ORIENTED")

_SHAPES_THE_RUN = ("MODEL.*", "INPUT.*", "DATALOADER.*", "SOLVER.*", "EFPN.*", "SEED")
_HARMLESS_TO_THE_RUN = (
    *_TESTING_ONLY,
    "DATALOADER.NUM_WORKERS",
    "SOLVER.MAX_ITER",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.REFERENCE_WORLD_SIZE",  # what it scales is compared
    "SOLVER.AMP.ENABLED",
    "EFPN.PRECISION",
    "EFPN.AUGMENT.CHECK_RADAR",  # what it decides is compared
    "EFPN.SOLVER.BASE_STEPS",
    "EFPN.SOLVER.KEEP_CHECKPOINTS",
)


def weights_depend_on(key: str) -> bool:
    return _matches(key, _SHAPES_THE_WEIGHTS) and not _matches(key, (*_TESTING_ONLY, *_FILTERS))


def refuse_changes_to_model(trained: Settings, asked: Settings, source: str) -> None:
    """Refuse any of the `asked` values that the weights of `source` would not work with."""
    for key, value in asked.items():
        if weights_depend_on(key) and key in trained and value != AUTO and not same(value, trained[key]):
            raise UserError(
                f"{source} was trained with {key} {trained[key]}, and its weights depend on that. "
                "Leave the key out, or fine-tune in a new run."
            )


def changes_to_run(run: Settings, now: Settings, steps_taken: int) -> list[str]:
    """A phrase for each setting in `now` that would make the rest of the `run` another experiment."""
    changed = [key for key in now if key in run and not same(run[key], now[key])]
    locked = [key for key in changed if _run_depends_on(key, run, now, steps_taken)]
    return [f"{key} was {run[key]} and is now {now[key]}" for key in locked]


def _run_depends_on(key: str, run: Settings, now: Settings, steps_taken: int) -> bool:
    on_crops = bool(run["EFPN.CROPS.SIZE"])
    if key in ("EFPN.TILES.SIZE", "EFPN.TILES.OVERLAP"):
        return not on_crops
    if key == "EFPN.TEST.SCALES":  # with several, crops show large objects at the coarser ones
        return on_crops and max(len(run[key]), len(now[key])) > 1
    if key == "SOLVER.STEPS":  # a longer schedule moves the steps that are still to come
        passed = [[step for step in settings[key] if step < steps_taken] for settings in (run, now)]
        return passed[0] != passed[1]
    return _matches(key, _SHAPES_THE_RUN) and not _matches(key, _HARMLESS_TO_THE_RUN)


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
