"""The metric keys of a trial record. Trial files and trials.csv store them, so they must not change."""

ACCURACY = "accuracy"
ADVERSARIAL_ACCURACY = "attacked"
SCHEDULE = "schedule"
UNCERTIFIED_RADIUS = "claimed"
CERTIFIED_RADIUS = "sound"
SMALL_GAP_UNCERTIFIED_RADIUS = "claimed_small_gap"
SMALL_GAP_CERTIFIED_RADIUS = "sound_small_gap"
DRIFT_CORRELATION = "drift_correlation"
GENERALIZATION_GAP = "generalisation_gap"
GRADIENT_NORM = "gradient_norm"
STEP_TIME_RATIO = "step_ratio"
ESTIMATED_DIMENSION = "estimated_dimension"

# The noise levels of the schedule, as a list. It is not a column of trials.csv, and release 0.1 did not store it.
SIGMAS = "sigmas"

# The columns of trials.csv besides `noise`, `seed` and `variant`. Each experiment has a subset of them.
OPTIONAL_COLUMNS = (
    "dimension",
    ESTIMATED_DIMENSION,
    ACCURACY,
    ADVERSARIAL_ACCURACY,
    SCHEDULE,
    UNCERTIFIED_RADIUS,
    CERTIFIED_RADIUS,
    SMALL_GAP_UNCERTIFIED_RADIUS,
    SMALL_GAP_CERTIFIED_RADIUS,
    DRIFT_CORRELATION,
    GENERALIZATION_GAP,
    GRADIENT_NORM,
    STEP_TIME_RATIO,
    "qstrong_version",
    "torch_version",
)
