"""The mapping from the preprocessors' fields to their keys in saved models.

The keys are part of model formats 1 and 2, and must not change when a field is renamed.
"""

from collections.abc import Collection, Mapping
from typing import Any

from qstrong.exceptions import CorruptModelError

KIND_KEY = "kind"
IMAGE_KIND, TABLE_KIND = "image", "table"

IMAGE_KEYS = {
    "channel_count": "channels",
    "height": "height",
    "width": "width",
    "pixel_min": "black",
    "pixel_max": "white",
    "has_unit_range": "fractional",
    "offset": "offset",
    "scale": "scale",
    "resampling": "resampling",
    "white_levels": "white_levels",
}
TABLE_KEYS = {"columns": "columns", "has_feature_names": "named", "has_user_scale": "own_scale"}
NUMERIC_COLUMN_KEYS = {
    "name": "name",
    "center": "centre",
    "scale": "scale",
    "clip_bound": "reach",
    "has_missing_indicator": "flagged",
    "unit": "unit",
}
CATEGORICAL_COLUMN_KEYS = {"name": "name", "categories": "categories", "keeps_missing_markers": "keeps_missing_markers"}
DATE_COLUMN_KEYS = {
    "name": "name",
    "center": "center_day",
    "scale": "scale_days",
    "has_time_of_day": "has_time_of_day",
    "order": "date_order",
}
TEXT_COLUMN_KEYS = {"name": "name", "is_free_text": "free_text"}
# Format 1 lacks these keys. Their fields default to its behavior.
_OPTIONAL_KEYS = {"resampling", "white_levels", "unit", "keeps_missing_markers"}


def serialize_fields(instance: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of `instance` by JSON key, in the order of `keys`."""
    return {key: getattr(instance, field) for field, key in keys.items()}


def deserialize_fields(
    saved: Mapping[str, Any], keys: Mapping[str, str], ignored_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the values of `saved` by field name. Raise CorruptModelError if a key is missing or unknown."""
    if invalid_keys := (saved.keys() ^ keys.values()) - (_OPTIONAL_KEYS & set(keys.values())) - set(ignored_keys):
        raise CorruptModelError(f"the keys {sorted(invalid_keys)} are missing or unknown")
    return {field: saved[key] for field, key in keys.items() if key in saved}
