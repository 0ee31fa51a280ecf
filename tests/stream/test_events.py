"""A Stream with `hash_bits` learns from dicts and frames as from their hashed rows."""

import datetime
import pickle
import subprocess
import sys
from collections import OrderedDict, defaultdict
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.utils import murmurhash3_32

import fastsgd as fs
from fastsgd._stream.events import hash_events

HASH_BITS = 12
SEEDS = range(5)
# Characters of one to four bytes in UTF-8, and NUL.
ALPHABET = list("ab0 =\0é語🙂")
CONTAINERS = {
    "dicts": lambda table: table.to_pylist(),
    "arrow": lambda table: table,
    "arrow_batch": lambda table: table.combine_chunks().to_batches()[0],
    "pandas": lambda table: table.to_pandas(),
    "pandas_arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas_nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas_objects": lambda table: table.to_pandas().astype(object),
    "polars": pl.from_arrow,
}


def hash_with_sklearn(events, hash_bits):
    """Return the CSR matrix that docs/events.md specifies."""
    values, indices, indptr = [], [], [0]
    for event in events:
        terms = defaultdict(list)
        for key, value in event.items():
            code = murmurhash3_32(str(key), 0, positive=True)
            if isinstance(value, str | bytes):
                code, value = murmurhash3_32(value, code, positive=True), 1
            if value is not None and not np.isnan(float(value)):
                terms[code % 2**hash_bits].append(float(value))
        for column in sorted(terms):
            if total := np.cumsum(sorted(terms[column]))[-1]:
                indices.append(column)
                values.append(total)
        indptr.append(len(values))
    arrays = np.array(values), np.int32(indices), np.int32(indptr)
    return sparse.csr_array(arrays, shape=(len(events), 2**hash_bits))


def assert_hashes_like(X, events, hash_bits=HASH_BITS):
    matrix, _ = hash_events(X, hash_bits)
    expected = hash_with_sklearn(events, hash_bits)
    assert matrix.shape == expected.shape
    assert_array_equal(matrix.indptr, expected.indptr)
    assert_array_equal(matrix.indices, expected.indices)
    assert_array_equal(matrix.values, expected.data)


def generate_strings(rng, count):
    sizes = rng.integers(0, 20, count)
    return [
        "".join(ALPHABET[i] for i in rng.integers(len(ALPHABET), size=size))
        for size in sizes
    ]


def generate_table(seed, row_count=300):
    """Return a table with missing values in columns of each common type."""
    rng = np.random.default_rng(seed)
    levels = np.array(generate_strings(rng, 10), object)
    columns = {
        "text": generate_strings(rng, row_count),
        "level": rng.choice(levels, row_count),
        "count": rng.integers(-3, 4, row_count),
        "price": rng.normal(size=row_count),
        "ratio": rng.random(row_count, np.float32),
        "is_new": rng.random(row_count) < 0.5,
    }
    arrays = {
        key: pa.array(values, mask=rng.random(row_count) < 0.2)
        for key, values in columns.items()
    }
    return pa.table(arrays | {"level": arrays["level"].dictionary_encode()})


def generate_labels(row_count, class_count=2):
    return np.random.default_rng(0).integers(class_count, size=row_count)


def create_trained_stream(**options):
    stream = fs.Stream("log_loss", hash_bits=HASH_BITS, **options)
    return stream.update(generate_table(0), generate_labels(300))


def assert_same_model(stream, expected):
    assert stream.steps == expected.steps
    assert_array_equal(stream.result().x, expected.result().x)
    assert_array_equal(stream.result().intercept, expected.result().intercept)


@pytest.mark.parametrize(
    ("event", "column"),
    [
        # Published MurmurHash3 test vectors.
        ({"": 1}, 0),
        ({"test": 1}, 0xBA6BD213 % 2**30),
        ({"Hello, world!": 1}, 0xC0363E43 % 2**30),
        ({"": "The quick brown fox jumps over the lazy dog"}, 0x2E4FF723),
    ],
)
def test_hash_matches_fixed_columns(event, column):
    matrix, _ = hash_events(event, 30)
    assert matrix.indices.tolist() == [column]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("hash_bits", [1, 4, 18, 30])
def test_dicts_match_reference_in_any_key_order(seed, hash_bits):
    rng = np.random.default_rng(seed)
    events = []
    for size in [*range(20), 255, 256, 257, 600]:
        numbers = rng.normal(size=size) * 10.0 ** rng.integers(-8, 8, size)
        values = [*generate_strings(rng, size), *numbers.tolist(), None, 0, 1, -1]
        keys = [f"{text}{i}" for i, text in enumerate(generate_strings(rng, size))]
        events.append({key: values[rng.integers(len(values))] for key in keys})
    shuffled = [
        dict(sorted(event.items(), key=lambda _: rng.random())) for event in events
    ]
    assert_hashes_like(events, events, hash_bits)
    assert_hashes_like(shuffled, events, hash_bits)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("hash_bits", [2, 20])
def test_containers_match_reference(seed, container, hash_bits):
    table = generate_table(seed, 1000)
    order = np.random.default_rng(seed).permutation(table.num_columns)
    X = CONTAINERS[container](table.select(order.tolist()))
    assert_hashes_like(X, table.to_pylist(), hash_bits)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("container", ["arrow", "pandas_arrow", "polars"])
def test_sliced_and_chunked_columns_match_reference(seed, container):
    rng = np.random.default_rng(seed)
    table = generate_table(seed, 1000)[3:]
    columns = {}
    for key in table.column_names:
        array = table[key].chunk(0)
        cuts = np.sort(rng.integers(len(array), size=4)).tolist()
        spans = zip([0, 0, *cuts], [0, *cuts, len(array)], strict=True)
        columns[key] = pa.chunked_array([array[start:stop] for start, stop in spans])
    assert_hashes_like(CONTAINERS[container](pa.table(columns)), table.to_pylist())


def list_arrow_arrays():
    texts = ["skipped", "", None, "twelve bytes", "thirteen byte", "語" * 30]
    for name in ("string", "binary"):
        for variant in (name, f"large_{name}", f"{name}_view"):
            yield pa.array(texts, getattr(pa, variant)())
    for dtype in (f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)):
        limits, arrow_type = np.iinfo(dtype), pa.from_numpy_dtype(np.dtype(dtype))
        yield pa.array([1, limits.min, None, limits.max], arrow_type)
        indices = pa.array([0, 5, None, 2, 1, 4], arrow_type)
        yield pa.DictionaryArray.from_arrays(indices, pa.array(["x", *texts])[1:])
    for dtype in ("f2", "f4", "f8"):
        yield pa.array(np.array([1, 0.1, np.nan, -0.0], dtype))
    yield pa.array([1, 7, None, 9]).dictionary_encode()
    for null_encoding in ("mask", "encode"):
        yield pa.array(texts * 3).dictionary_encode(null_encoding)
    yield pa.array([None, None], pa.string()).dictionary_encode()
    yield pa.array([Decimal(1), Decimal("2.5"), None])
    yield pa.RunEndEncodedArray.from_arrays([2, 5], ["a", "b"])
    yield pa.nulls(3)


@pytest.mark.parametrize("array", list(list_arrow_arrays()), ids=lambda a: str(a.type))
def test_arrow_types_match_reference(array):
    table = pa.table({"key": array})[1:]
    assert_hashes_like(table, table.to_pylist())


@pytest.mark.parametrize(
    ("frame", "values"),
    [
        (pd.DataFrame({"key": ["a", 2, pd.NA, True]}), ["a", 2, None, 1]),
        (pd.DataFrame({"key": pd.Categorical(["a", 2, None])}), ["a", 2, None]),
        (pd.DataFrame({"key": pd.arrays.SparseArray([0, 3])}), [0, 3]),
        (pd.DataFrame({"key": np.arange(6.0)})[::-2], [5, 3, 1]),
        (pd.DataFrame({"key": np.array([1, 2], ">i4")}), [1, 2]),
        (pl.DataFrame({"key": pl.Series(["b"], dtype=pl.Enum(["a", "b"]))}), ["b"]),
        (pl.DataFrame({"key": pl.Series([2**100], dtype=pl.Int128)}), [2**100]),
        (pl.DataFrame({"key": pl.Series(["a", 2], dtype=pl.Object)}), ["a", 2]),
        (pl.DataFrame({"key": [None, None]}), [None, None]),
    ],
)
def test_library_specific_columns_match_reference(frame, values):
    assert_hashes_like(frame, [{"key": value} for value in values])


@pytest.mark.parametrize(
    ("value", "equivalent"),
    [
        (np.str_("a"), "a"),
        ("é".encode(), "é"),
        (np.True_, 1),
        (np.int8(-3), -3),
        *[(value, float(value)) for value in (2**53 + 3, -(2**63), 2**63, 10**30)],
        (np.float32(0.5), 0.5),
        (Decimal("0.5"), 0.5),
        (Fraction(1, 2), 0.5),
        *[(value, None) for value in (np.nan, pd.NA, pd.NaT, False, -0.0)],
    ],
)
def test_scalar_types_match_builtin_equivalent(value, equivalent):
    assert_hashes_like({"key": value}, [{"key": equivalent}])


@pytest.mark.parametrize("convert", [OrderedDict, MappingProxyType, pd.Series])
def test_mappings_are_events(convert):
    event = {"site": "a", "price": 2.5}
    assert_hashes_like(convert(event), [event])
    assert_hashes_like((convert(event), event), [event, event])


def test_integer_keys_are_decimal_strings():
    expected = [{"0": 1.5, "1": "a"}]
    assert_hashes_like({0: 1.5, np.int64(1): "a"}, expected)
    assert_hashes_like(pd.DataFrame([[1.5, "a"]]), expected)


def test_dict_does_not_depend_on_earlier_dicts():
    rng = np.random.default_rng(0)
    shared_keys = [*generate_strings(rng, 300), *range(1000, 1300)]
    for size in rng.choice([1, 5, 30, 256, 257, 600], 60):
        # A new key can take the address of one that has been freed.
        keys = [
            f"new{rng.integers(10**6)}" if rng.random() < 0.3 else key
            for key in shared_keys[rng.integers(2) :: rng.choice([-1, 1])][:size]
        ]
        event = dict(zip(keys, generate_strings(rng, len(keys)), strict=True))
        assert_hashes_like(event, [event], rng.choice([4, 20]))


def test_hashed_row_survives_later_dicts():
    values = hash_events({"a": 1.5}, HASH_BITS)[0].values
    hash_events({"b": 2.5}, HASH_BITS)
    assert values.tolist() == [1.5]


def test_dict_can_be_hashed_while_another_is_in_use():
    other = create_trained_stream()

    class PredictingNumber(Fraction):
        def __float__(self):
            other.predict({"x": "y", "z": 3.0})
            return 2.0

    def get_step_size(step):
        other.predict({"x": "y", "z": 3.0})
        return 0.1

    stream = fs.Stream(hash_bits=HASH_BITS, step_size=get_step_size)
    stream.update({"a": "b", "c": PredictingNumber(), "d": 1.0}, 1)
    expected = fs.Stream(hash_bits=HASH_BITS, step_size=lambda step: 0.1)
    assert_same_model(stream, expected.update([{"a": "b", "c": 2, "d": 1}], [1]))


def test_declined_dict_is_hashed_once():
    class CountingNumber(Fraction):
        def __float__(self):
            conversions.append(self)
            return 1.0

    conversions = []
    create_trained_stream().update({"a": CountingNumber()}, 1, sample_weight=0)
    assert len(conversions) == 1


def test_repeated_column_names_are_summed():
    frame = pd.DataFrame([[1.5, 2]], columns=["a", "a"])
    assert_hashes_like(frame, [{"a": 3.5}])


@pytest.mark.parametrize(
    ("options", "class_count"),
    [
        ({"loss": "log_loss"}, 2),
        ({"loss": "log_loss", "step_size": 0.1, "l1": 1e-3}, 2),
        ({"loss": "poisson", "l2": 1e-3, "constraint": fs.Box(lower=0)}, 5),
        ({"loss": "softmax", "n_classes": 3}, 3),
        ({"loss": "softmax", "n_classes": 3, "step_size": 0.1}, 3),
        ({"loss": "log_loss", "constraint": fs.L1Ball(2)}, 2),
    ],
)
def test_stream_matches_stream_on_reference_rows(options, class_count):
    table, y = generate_table(1), generate_labels(300, class_count)
    weights = np.random.default_rng(1).integers(3, size=len(y)) / 2
    events = table.to_pylist()
    rows = hash_with_sklearn(events, HASH_BITS)
    expected = fs.Stream(**options).update(rows, y, weights)
    for X in (table, events, rows, rows.todok()):
        stream = fs.Stream(**options, hash_bits=HASH_BITS).update(X, y, weights)
        assert_same_model(stream, expected)
        assert_allclose(stream.predict(X), expected.predict(rows), atol=1e-13)

    stream = fs.Stream(**options, hash_bits=HASH_BITS)
    for event, label, weight in zip(events, y.tolist(), weights, strict=True):
        assert_array_equal(stream.predict(event), stream.predict([event])[0])
        stream.update(event, label, weight)
    assert_same_model(stream, expected)
    assert stream.progressive_loss == expected.progressive_loss

    stream = fs.Stream(**options, hash_bits=HASH_BITS)
    for event, label, weight in zip(events, y.tolist(), weights, strict=True):
        expected_score = stream.predict(event)
        score = stream.predict_and_update(event, label, weight)
        assert type(score) is type(expected_score)
        assert_allclose(score, expected_score, rtol=1e-9, atol=1e-9)
    assert_same_model(stream, expected)


@pytest.mark.parametrize("split", [0, 10, 200])
def test_pickled_stream_resumes_on_other_container(split):
    table, y = generate_table(0), generate_labels(300)
    stream = fs.Stream("log_loss", hash_bits=HASH_BITS).update(table[:split], y[:split])
    stream = pickle.loads(pickle.dumps(stream))
    stream.update(table[split:].to_pandas().iloc[:, ::-1], y[split:])
    assert_same_model(stream, create_trained_stream())


def test_stored_hash_bits_must_match_feature_count():
    state = create_trained_stream().__getstate__()
    state["arguments"]["hash_bits"] += 1
    with pytest.raises(ValueError, match="hash_bits"):
        fs.Stream().__setstate__(state)


def test_empty_input_has_no_features():
    stream = create_trained_stream()
    intercept = stream.result().intercept
    assert stream.predict({}) == intercept
    assert type(stream.predict({})) is float
    assert stream.predict(pd.DataFrame(index=range(2))).tolist() == [intercept] * 2
    for X in ([], generate_table(0)[:0], pl.DataFrame(), pd.DataFrame()):
        assert stream.update(X, []).predict(X).shape == (0,)
    assert stream.update({}, 1).steps == 301


def test_hash_bits_fixes_feature_count():
    stream = fs.Stream(hash_bits=3)
    assert stream.n_features == 8
    assert stream.predict({"a": 1}) == 0
    with pytest.raises(ValueError, match="8 columns"):
        stream.update(np.ones((2, 5)), [0, 1])
    with pytest.raises(ValueError, match=r"x0.*\(8,\)"):
        fs.Stream(hash_bits=3, x0=np.ones(5))


def test_result_as_x0_gives_same_predictions():
    stream, table = create_trained_stream(), generate_table(1)
    server = fs.Stream("log_loss", hash_bits=HASH_BITS, x0=stream.result())
    assert_allclose(server.predict(table), stream.predict(table), atol=1e-13)


def assert_rejected(X, y, error, pattern, sample_weight=None):
    stream = create_trained_stream()
    with pytest.raises(error, match=pattern):
        stream.update(X, y, sample_weight)
    assert pickle.dumps(stream) == pickle.dumps(create_trained_stream())


@pytest.mark.parametrize(
    ("value", "error", "remedy"),
    [
        (np.inf, ValueError, "clip"),
        (np.float32("-inf"), ValueError, "clip"),
        (10**400, ValueError, "clip"),
        (Decimal("sNaN"), ValueError, "None"),
        ("\ud800", ValueError, "surrogate"),
        (["a"], TypeError, "its own key"),
        ({"a": 1}, TypeError, "its own key"),
        (np.ones(1), TypeError, "its own key"),
        (1j, TypeError, "convert"),
        (datetime.date(2020, 1, 1), TypeError, "convert"),
        (np.timedelta64(1, "ns"), TypeError, "convert"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_invalid_value_names_key_and_leaves_stream_unchanged(value, error, remedy):
    event = {"valid": "a", "invalid": value}
    assert_rejected(event, 1, error, f"'invalid', .*{remedy}")
    assert_rejected([{"a": 1}, event], [0, 1], error, f"'invalid' in row 1.*{remedy}")
    with pytest.raises(error, match="'invalid'"):
        create_trained_stream().predict(event)


@pytest.mark.parametrize("container", ["arrow", "pandas", "polars"])
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (np.inf, ValueError),
        (datetime.datetime(2020, 1, 1), TypeError),
        (datetime.timedelta(1), TypeError),
        (["a"], TypeError),
        ({"a": 1}, TypeError),
    ],
)
def test_invalid_column_names_key_and_row(container, value, error):
    table = pa.table({"valid": ["a"] * 5000, "invalid": [None] * 4999 + [value]})
    X = CONTAINERS[container](table)
    assert_rejected(X, generate_labels(5000), error, "'invalid' in row 4999")


def test_period_column_is_not_read_as_its_integer_storage():
    frame = pd.DataFrame({"month": pd.period_range("2020-01", periods=2, freq="M")})
    assert_rejected(frame, [0, 1], TypeError, "'month' in row 0")


def list_malformed_arrow_arrays():
    for index in (-1, 1):
        yield pa.DictionaryArray.from_arrays([0, index], ["a"], safe=False)
    offsets = pa.py_buffer(np.int32([0, 2**30, 2]))
    yield pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")])
    for view in ([-1, 0, 0, 0], [20, 0, 1, 0], [20, 0, 0, 1]):
        buffers = [None, pa.py_buffer(np.int32(view * 2)), pa.py_buffer(bytes(20))]
        yield pa.Array.from_buffers(pa.string_view(), 2, buffers)


def test_malformed_arrow_array_is_rejected():
    for array in list_malformed_arrow_arrays():
        table = pa.table({"key": array})
        assert_rejected(table, [0, 1], ValueError, "out of range for the key 'key'")


def test_invalid_structure_is_rejected():
    assert_rejected({("a", "b"): 1}, 1, TypeError, r"key \('a', 'b'\).*use strings")
    assert_rejected(pd.DataFrame({0.5: [1]}), [1], TypeError, "key 0.5.*use strings")
    assert_rejected({"\ud800": 1}, 1, ValueError, "key.*surrogate")
    assert_rejected(pd.Series([1, 2], ["a", "a"]), 1, ValueError, "key 'a'.*distinct")
    assert_rejected([{}, None], [0, 1], TypeError, r"X\[1\]=None.*pass a dict")
    assert_rejected({"1": 1e308, 1: 1e308}, 1, ValueError, "overflows; rescale")


@pytest.mark.parametrize(
    ("y", "sample_weight", "name"),
    [
        (2, None, "y"),
        (np.nan, None, "y"),
        ([0, 1], None, "y"),
        (1, -1.0, "sample_weight"),
        (1, np.inf, "sample_weight"),
    ],
)
def test_invalid_target_or_weight_of_event_is_rejected(y, sample_weight, name):
    assert_rejected({"a": 1}, y, ValueError, rf"\b{name}\b", sample_weight)


def test_row_labels_of_frame_must_match_targets():
    frame = pd.DataFrame({"a": ["x", "y"]}, index=[5, 6])
    assert_rejected(frame, pd.Series([0, 1], [6, 5]), ValueError, "different orders")


def test_dict_that_grows_during_hashing_is_rejected():
    class GrowingNumber(Fraction):
        def __float__(self):
            event.pop("a")
            event["b"] = 1
            return 1.0

    event = {"a": GrowingNumber()}
    assert_rejected(event, 1, RuntimeError, "changed")


@pytest.mark.parametrize("hash_bits", [0, 31, 2**18, 2.5, np.nan, True, "18"])
def test_invalid_hash_bits_is_rejected(hash_bits):
    with pytest.raises((TypeError, ValueError), match="hash_bits"):
        fs.Stream(hash_bits=hash_bits)


@pytest.mark.parametrize("X", [{"a": 1}, [{"a": 1}]])
def test_dict_without_hash_bits_names_argument(X):
    with pytest.raises(TypeError, match="hash_bits=20"):
        fs.Stream().update(X, 1)


def test_events_need_neither_scipy_nor_pyarrow():
    script = (
        "import sys; sys.modules['scipy'] = sys.modules['pyarrow'] = None\n"
        "import fastsgd as fs, pandas as pd, polars as pl\n"
        "events = [{'a': str(i % 3), 'b': i, 'c': None} for i in range(50)]\n"
        "frames = [pd.DataFrame(events), pl.DataFrame(events)]\n"
        "frames.append(frames[0].astype({'a': 'category'}))\n"
        "stream = fs.Stream(hash_bits=8).update(events, range(50))\n"
        "for frame in frames:\n"
        "    assert (stream.predict(frame) == stream.predict(events)).all()"
    )
    subprocess.run([sys.executable, "-c", script], timeout=120, check=True)
