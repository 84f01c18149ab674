from datetime import date

import numpy as np
import pandas as pd
import pytest

from qstrong import QStrongClassifier, load
from qstrong.data import deserialize_preprocessor, fit_encoding, load_inputs, load_training_data
from qstrong.exceptions import CorruptModelError, InvalidDataError

DATES = pd.Series(pd.date_range("2024-01-01", periods=60, freq="5D"), name="day")
TIMES = DATES + pd.to_timedelta(np.arange(60) * 23, "min")


@pytest.fixture
def write_dates(tmp_path):
    def write_table(cells, suffix=".csv"):
        frame = pd.DataFrame({"day": cells, "mass": 1.5, "kind": np.arange(len(cells)) % 2})
        path = tmp_path / f"table{suffix}"
        {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}[suffix](path, index=False)
        return path

    return write_table


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y"]
)
def test_date_formats_give_the_same_values(write_dates, date_format):
    dataset = load_training_data(write_dates(DATES.dt.strftime(date_format)), target="kind")
    assert dataset.x["day"].tolist() == DATES.tolist()


@pytest.mark.parametrize("time_format", ["%Y-%m-%dT%H:%M:%S.%f+02:00", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%MZ"])
def test_time_formats_give_the_local_time(write_dates, time_format):
    dataset = load_training_data(write_dates(TIMES.dt.strftime(time_format)), target="kind")
    assert dataset.x["day"].tolist() == TIMES.tolist()


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_files_and_frames_give_the_same_features(write_dates, suffix):
    times = TIMES.mask(TIMES.index == 3)
    path = write_dates(times, suffix)
    preprocessor = fit_encoding(load_training_data(path, target="kind").x)
    expected = preprocessor.transform(load_inputs(path, preprocessor).x)
    assert expected.shape == (60, 13) and not expected[3, 1:].any() and np.isfinite(expected).all()
    for cells in (times, times.astype(str), times.dt.tz_localize("Asia/Tokyo")):
        frame = pd.DataFrame({"day": cells, "mass": 1.5})
        np.testing.assert_array_equal(fit_encoding(frame).transform(frame), expected)


def test_order_of_day_and_month_is_saved(write_dates):
    training = load_training_data(write_dates(DATES.dt.strftime("%d/%m/%Y")), target="kind")
    preprocessor = deserialize_preprocessor(fit_encoding(training.take(np.arange(30)).x).to_json())
    assert load_inputs(write_dates(["01/02/2024"]), preprocessor).x["day"][0] == pd.Timestamp("2024-02-01")
    with pytest.raises(InvalidDataError, match="'12/25/2024' in row 2, which is not a date with the day first"):
        load_inputs(write_dates(["12/25/2024"]), preprocessor)


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["01/02/2024", "03/04/2024"] * 5, "day or the month"), (["2024-01-05"] * 9 + ["2024-02-30"], "not a date")],
)
def test_unreadable_dates_are_not_guessed(write_dates, cells, message):
    dataset = load_training_data(write_dates(cells), target="kind")
    assert list(dataset.x) == ["mass"] and message in dataset.notes[0]
    assert fit_encoding(load_training_data(write_dates(cells), target="kind", keep=["day"]).x).date_names == ()
    with pytest.raises(InvalidDataError, match=message):
        fit_encoding(pd.DataFrame({"day": cells}))


def test_dates_that_only_one_class_has_are_a_target_leak(write_dates):
    dataset = load_training_data(write_dates(DATES.mask(DATES.index % 2 == 0)), target="kind")
    assert list(dataset.x) == ["mass"] and "leaks the target" in dataset.notes[0]


def test_version_numbers_are_not_dates():
    assert fit_encoding(pd.DataFrame({"version": ["1.2.10", "1.3.11"] * 5})).date_names == ()


def test_radius_does_not_cover_dates():
    preprocessor = fit_encoding(pd.DataFrame({"day": DATES, "mass": np.arange(60.0)}))
    features = preprocessor.transform(pd.DataFrame({"day": [date(2024, 3, 1), date(2999, 7, 4)], "mass": 2.0}))
    assert np.abs(features).max() <= 2
    assert (features[0] == features[1])[preprocessor.perturbation_mask].tolist() == [True]
    assert (preprocessor.held_fixed, list(preprocessor.column_scales)) == (("day",), ["mass"])


@pytest.mark.parametrize("field", [{"scale_days": 0}, {"center_day": "1"}, {"date_order": "year first"}])
def test_corrupt_date_column_is_rejected(field):
    saved = fit_encoding(DATES.to_frame()).to_json()
    with pytest.raises(CorruptModelError):
        deserialize_preprocessor({**saved, "columns": [saved["columns"][0] | field]})


def test_classifier_learns_weekends_of_later_dates(tmp_path):
    days = pd.date_range("2023-01-01", periods=400)
    x, y = pd.DataFrame({"day": days, "mass": np.arange(400) % 3}), days.day_of_week >= 5
    QStrongClassifier(epochs=30, sigma=0.25, random_state=0).fit(x[:350], y[:350]).save(tmp_path)
    classifier = load(tmp_path)
    assert classifier.score(x[350:], y[350:]) > 0.95
    assert classifier.certify(x[-1:], n=100).held_fixed == ("day",)


def test_a_date_is_parsed_without_regard_to_the_other_rows_of_its_batch():
    encoding = fit_encoding(pd.DataFrame({"date": pd.date_range("2024-01-01", periods=40, freq="9D"), "x": range(40)}))
    expected = encoding.transform(pd.DataFrame({"date": ["2024-01-25"] * 2, "x": 0}))
    np.testing.assert_array_equal(
        encoding.transform(pd.DataFrame({"date": ["25/01/2024", "01/25/2024"], "x": 0})), expected
    )
    with pytest.raises(InvalidDataError, match=r"01/09/2024.*the day or the month could be first"):
        encoding.transform(pd.DataFrame({"date": ["25/01/2024", "01/09/2024"], "x": 0}))
